"""Which of a replica's forward and backward passes are replayed as CUDA graphs.

A shape runs eagerly the first time, is captured the second, and is checked against an eager pass the
third, on data that the capture has not seen. With `torch.compile`, those three follow the passes that compile.
"""

import gc
import operator
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from balanced.comm.collectives import Reduce
from balanced.core.metrics import Sums
from balanced.engine.cuda_graphs.segments import SegmentedGraph
from balanced.engine.replica import Outcome, Replica
from balanced.memory.oom_retry import BufferBackup
from balanced.replication.parallel_apply import ReplicaContext
from balanced.replication.sync_batchnorm.functional import Exchange
from balanced.replication.sync_batchnorm.layers import PassMoments
from balanced.replication.thread_safety import exclusively
from balanced.utils import pytree, torch_internals
from balanced.utils.errors import GraphError

_MOST_GRAPHS = 8
_MOST_SHAPES = 1024
_WAY_OUT = "Train without graphs (parallel.graphs=false, or graphs=False)"
Pass = Callable[[Any, Exchange], Outcome]  # of a shard on its device, and with its all-reduce
Key = tuple[bool, Hashable, bool]  # whether BatchNorm is synchronised, the inputs' form, whether it is a step's first


@dataclass
class Graph:
    """A captured pass, with the static tensors of its inputs and results. If it `writes`, it replaces the gradients."""

    segments: SegmentedGraph
    inputs: list[Tensor]
    written: Outcome
    writes: bool
    checked: bool = False

    def load(self, shard: Any) -> None:
        """Copy a shard into the static inputs."""
        for static, tensor in zip(self.inputs, pytree.tensors(shard), strict=True):
            static.copy_(tensor, non_blocking=True)

    def outcome(self) -> Outcome:
        """A copy of the last replay's results, which the next would overwrite."""
        return _copied(self.written)


def _copied(outcome: Outcome) -> Outcome:
    sums, moments, ready = outcome
    if moments.stacked is not None:
        moments = PassMoments(moments.calls, moments.stacked.clone())
    outputs = pytree.map_tensors(torch.clone, sums.outputs)
    return Outcome(Sums(sums.names, sums.values.clone(), outputs), moments, ready)


@contextmanager
def no_collection() -> Iterator[None]:
    """A block without garbage collection, which could free an old step's pool: torch aborts if another is in use."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class GraphCache:
    """One replica's CUDA graphs, by `Key`, and the memory pool that they share.

    Call `eagerly` and `train` in the replica's scope, under `no_collection`.
    """

    def __init__(self, replica: Replica, devices: int, tolerance: float) -> None:
        self._replica, self._devices, self._tolerance = replica, devices, tolerance
        self._graphs: dict[Key, Graph] = {}
        self._anchor: torch.cuda.CUDAGraph | None = None  # a pool that has lost its last graph takes no other
        self._seen: set[Hashable] = set()
        # Eager passes borrow the graphs' memory, or an odd batch or an evaluation would need as much again.
        with replica.stream.scope():
            self._pool = torch.cuda.MemPool()
        self._held: set[int] = set()
        self._borrowed = False
        self._modes: Hashable = None
        self.may_have_grown = False  # whoever asks resets it

    def close(self) -> None:
        """Free the graphs, which must go before their pool."""
        self._clear()
        self._anchor = None
        self._replica.drop_grads()

    def _clear(self) -> None:
        torch.cuda.synchronize(self._replica.stream.device)
        self._graphs.clear()

    def eagerly(self, run: Pass, shard: Any, exchange: Exchange) -> Outcome:
        """Run a pass without a graph, in the graphs' memory."""
        stream = self._replica.stream
        loaded = pytree.map_tensors(stream.load, shard)
        self._borrowed = self.may_have_grown = True

        def outside_the_pool(key: Hashable, local: Tensor, reduce: Reduce) -> Tensor:
            stack.close()  # this thread may make the other replicas' results, which outlive its pass
            try:
                return exchange(key, local, reduce)
            finally:
                stack.enter_context(torch.cuda.use_mem_pool(self._pool, stream.device))

        with ExitStack() as stack:
            stack.enter_context(torch.cuda.use_mem_pool(self._pool, stream.device))
            outcome = run(loaded, outside_the_pool)
        return _copied(outcome)

    def follow_modes(self, modes: Hashable) -> None:
        """Drop the graphs if the modes changed: others may use other weights, and all graphs share the gradients."""
        if modes != self._modes:
            self._modes = modes
            self._clear()
            self._seen.clear()

    def look_up(self, shard: Any, sync: bool, first: bool) -> tuple[Key, Graph | None]:
        """A training pass's key, which `train` needs, and its graph if that has passed its check."""
        self._drop_if_overlapped()
        # Plain values are baked into a graph, so they belong to its key.
        signature = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in pytree.leaves(shard))
        graph = self._graphs.get(key := (sync, signature, first))
        return key, graph if graph and graph.checked else None

    def prepare(self, graph: Graph | None, first: bool) -> None:
        """Leave the gradients as a replay of `graph`, or else an eager pass, must find them."""
        if first and not self._graphs:
            self._replica.drop_grads()
        elif first and not (graph and graph.writes):
            torch_internals.zero_all(self._grads())

    def train(self, run: Pass, shard: Any, context: ReplicaContext, key: Key) -> Outcome:
        """Run a training pass eagerly, or capture, check or replay it, whichever is due for its `key`."""
        run, first = partial(self._reaching_the_same_weights, run), key[2]
        visit = key, threading.get_ident()  # a thread cannot make its cuDNN and cuBLAS handles while it captures
        graph = self._graphs.get(key)
        suspended = torch_internals.compiler_suspended()  # the pass would run other code than the graph's
        if graph is not None and not graph.checked:
            if not suspended:
                return self._check(graph, run, shard, context, first)
            graph = None
        elif graph is None and visit in self._seen and not suspended and self._may_capture(first):
            with exclusively():
                graph = self._graphs[key] = self._capture(run, shard, writes=not self._graphs)
        self.prepare(graph, first)
        if graph is None:
            compiled = torch_internals.graphs_compiled()
            outcome = self.eagerly(run, shard, context.exchange)
            # Nothing can be compiled in a capture, and a pass that compiled may have changed what its guards look at.
            if not suspended and compiled == torch_internals.graphs_compiled() and len(self._seen) < _MOST_SHAPES:
                self._seen.add(visit)
            return outcome
        graph.load(shard)
        graph.segments.replay(context.exchange)
        return graph.outcome()

    def _may_capture(self, first: bool) -> bool:
        """The first graph must be of a step's first pass, as it replaces the gradients."""
        return len(self._graphs) < _MOST_GRAPHS and (first or bool(self._graphs))

    def _reaching_the_same_weights(self, run: Pass, loaded: Any, exchange: Exchange) -> Outcome:
        """`run`, refused if it skips a weight: that would get an old gradient, or zeros where one device has none."""
        before = torch_internals.versions(self._grads())
        outcome = run(loaded, exchange)
        after = torch_internals.versions(self._grads())
        if self._graphs and (len(before) != len(after) or any(map(operator.eq, before, after))):
            raise _differs("they reach other weights")
        return outcome

    def _grads(self) -> list[Tensor]:
        return [grad for grad in self._replica.grads if grad is not None]

    def _live_blocks(self) -> set[int]:
        segments = self._pool.snapshot()
        return {b["address"] for s in segments for b in s["blocks"] if b["state"] == "active_allocated"}

    def _drop_if_overlapped(self) -> None:
        """A replay would overwrite whatever an eager pass left alive in the pool, such as a new cache."""
        if self._borrowed and self._graphs and not self._live_blocks() <= self._held:
            self._clear()
        self._borrowed = False

    def _capture(self, run: Pass, shard: Any, writes: bool) -> Graph:
        """The first graph `writes` the gradients, which saves zeroing and adding. All later passes add to those."""
        stream = self._replica.stream
        if writes:
            self._replica.drop_grads()
        static = pytree.map_tensors(stream.load, shard)
        segments, addresses = SegmentedGraph(self._devices), self._replica.addresses()
        torch.cuda.synchronize(stream.device)
        try:
            outcome = segments.capture(lambda cut: run(static, cut), self._pool, stream.device)
        except (torch.OutOfMemoryError, GraphError):
            raise
        except RuntimeError as error:
            cause = str(error.__context__ or error).splitlines()[0]
            raise GraphError(
                f"The model cannot be captured as a CUDA graph ({cause}). {_WAY_OUT}, "
                "or remove what makes the host wait, such as .item() or branching on a tensor."
            ) from error
        if addresses != self._replica.addresses():
            raise GraphError(
                f"The forward pass moves weights, as flatten_parameters() does: remove that. Or: {_WAY_OUT}."
            )
        self._held, self._anchor, self.may_have_grown = self._live_blocks(), segments.graphs[0], True
        return Graph(segments, pytree.tensors(static), outcome, writes)

    def _check(self, graph: Graph, run: Pass, shard: Any, context: ReplicaContext, first: bool) -> Outcome:
        """Compare a replay with an eager pass from the same state. The replay reuses the latter's all-reduces."""
        grads, points = self._grads(), iter(graph.segments.sync_points)
        earlier = [] if first else [grad.to("cpu", copy=True) for grad in grads]
        buffers, random_state = BufferBackup(self._replica.modules, also=self._replica.written), context.rng.state()
        buffers.save()

        def recording(key: Hashable, local: Tensor, reduce: Reduce) -> Tensor:
            if (point := next(points, None)) is None or point.key != key:
                raise _differs("they reach other BatchNorm layers")
            point.set_result(result := context.exchange(key, local, reduce))
            return result

        def fingerprint(outcome: Outcome) -> Tensor:
            return torch.cat([outcome.sums.values[:2], torch.stack(torch_internals.norms(grads))]).cpu()

        torch_internals.zero_all(grads)
        outcome = self.eagerly(run, shard, recording)
        self._drop_if_overlapped()
        if self._graphs and (eager := fingerprint(outcome)).isfinite().all():  # else the check must wait
            buffers.restore()
            context.rng.restore(random_state)
            torch_internals.zero_all(grads)
            graph.load(shard)
            graph.segments.replay(None)
            replayed = fingerprint(outcome := graph.outcome())
            if not ((replayed - eager).abs() <= self._tolerance * (eager.abs() + eager[2:].max())).all():
                raise _differs(f"loss {replayed[0]:.6g} against {eager[0]:.6g}")
            graph.checked = True
        for grad, before in zip(grads, earlier, strict=False):
            grad.add_(before.to(grad.device))
        return outcome._replace(ready={})  # the gradients were not final at those events


def _differs(how: str) -> GraphError:
    return GraphError(
        f"A CUDA graph's replay differs from the eager step ({how}). A replay skips Python, so the model or the "
        f"loss probably branches or counts there. {_WAY_OUT}."
    )
