"""Looking inside the product, for what no result shows: that a fast path is taken, or that work is done once."""

import pkgutil
from contextlib import contextmanager
from unittest import mock

from balanced.comm import buckets
from balanced.utils import torch_internals

_FUNCTIONS = {
    "fused Adam kernel": "balanced.utils.torch_internals.fused_adam",
    "graph replay": "balanced.engine.cuda_graphs.segments.SegmentedGraph.replay",
    "optimizer graph capture": "balanced.engine.cuda_graphs.optimizer_graph.OptimizerGraph._capture",
    "replica threads": "balanced.replication.parallel_apply.ReplicaThreads.run",
    "strategy setup": "balanced.training.setup.make_setup",
    "table reading": "balanced.data.sentences.read_table",
    "text reading": "balanced.data.text.read_text",
}


def unsaved_errors():
    """A context manager in which a run that fails in a step does not save the steps before it."""
    return mock.patch("balanced.base_strategy.Strategy.abandon_step", return_value=False)


def calls_of(name):
    """A context manager that gives a `Mock` with the calls of that function, which still runs."""
    return mock.patch(_FUNCTIONS[name], autospec=True, side_effect=pkgutil.resolve_name(_FUNCTIONS[name]))


def around_bucket_copies(around):
    """`around(packed, send)` makes each copy of a bucket between devices, by calling `send()`."""

    def carry(packed, arrived, real=buckets.carry):
        around(packed, lambda: real(packed, arrived))

    return mock.patch.object(buckets, "carry", carry)


def around_captures(section):
    """Each capture of a CUDA graph runs inside the context manager `section()`."""

    @contextmanager
    def capturing(*arguments, real=torch_internals.capturing):
        with section(), real(*arguments):
            yield

    return mock.patch.object(torch_internals, "capturing", capturing)


def streams_of(step):
    return step._engine.streams


def graph_count(step):
    return sum(len(graphs._graphs) for graphs in step._engine.replica_set.graphs.values())


def state_split_of(step):
    """The devices' shares of the optimizer's state."""
    return step._engine.state_split


def place_state(step, state_split):
    """Shard the optimizer's state in these proportions. With None, the next step shards it by free memory."""
    step._engine.place(state_split)
