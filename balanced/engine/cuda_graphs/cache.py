"""Which of a replica's forward and backward passes are replayed as CUDA graphs.

A shape runs eagerly the first time, is captured the second, and is checked against an eager pass the
third, on data that the capture has not seen. If its Python was judged, the check follows the capture at once.
With `torch.compile`, those three follow the passes that compile.
"""

import gc
import threading
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from balanced.comm.collectives import Reduce
from balanced.core.metrics import Sums
from balanced.engine.casts import own_casts
from balanced.engine.cuda_graphs.failed_capture import cannot_capture, end_capture
from balanced.engine.cuda_graphs.fingerprint import fingerprint
from balanced.engine.cuda_graphs.forms import form_of
from balanced.engine.cuda_graphs.policy import GraphPolicy
from balanced.engine.cuda_graphs.segments import SegmentedGraph
from balanced.engine.replica import Outcome, Replica
from balanced.memory.oom_retry import BufferBackup
from balanced.replication.parallel_apply import ReplicaContext
from balanced.replication.sync_batchnorm.functional import Exchange
from balanced.replication.sync_batchnorm.layers import PassMoments
from balanced.replication.thread_safety import exclusively
from balanced.utils import pytree, torch_internals

_MOST_GRAPHS = 16
_MOST_SHAPES = 1024
_SMALL_INT = 256  # Python never frees these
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

    def __init__(self, replica: Replica, devices: int, tolerance: float, policy: GraphPolicy) -> None:
        self._replica, self._devices, self._tolerance, self._policy = replica, devices, tolerance, policy
        self.failure: str | None = None  # why nothing more may be replayed
        self._graphs: dict[Key, Graph] = {}
        self._anchor: torch.cuda.CUDAGraph | None = None  # a pool that has lost its last graph takes no other
        self._seen: set[tuple[Key, int]] = set()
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

        with own_casts(), ExitStack() as stack:
            stack.enter_context(torch.cuda.use_mem_pool(self._pool, stream.device))
            outcome = run(loaded, outside_the_pool)
        return _copied(outcome)

    def follow_modes(self, modes: Hashable) -> None:
        """Drop the graphs if the modes changed: others may use other weights, and all graphs share the gradients."""
        if modes != self._modes:
            self._modes = modes
            self.forget()

    def forget(self) -> None:
        """Drop the graphs, and have each shape run eagerly once more before it is captured."""
        self._clear()
        self._seen.clear()

    def look_up(self, shard: Any, sync: bool, first: bool) -> tuple[Key, Graph | None]:
        """A training pass's key, which `train` needs, and its graph if that has passed its check."""
        self._drop_if_overlapped()
        graph = self._graphs.get(key := (sync, form_of(shard), first))
        return key, graph if graph and graph.checked else None

    def is_empty(self) -> bool:
        """Whether it holds no graph, and so no gradients between steps."""
        return not self._graphs

    def has_room(self) -> bool:
        """Whether it takes another graph. None makes way, so that many shapes cause no captures without end."""
        return len(self._graphs) < _MOST_GRAPHS

    def is_due(self, key: Key) -> bool:
        """Whether `train`, if allowed, may capture or check a graph for `key`."""
        if torch_internals.compiler_suspended():
            return False
        if graph := self._graphs.get(key):
            return not graph.checked
        return self._may_capture(key[2]) and any(seen == key for seen, _ in self._seen)

    def prepare(self, graph: Graph | None, first: bool) -> None:
        """Leave the gradients as a replay of `graph`, or else an eager pass, must find them."""
        if first and not self._graphs:
            self._replica.drop_grads()
        elif first and not (graph and graph.writes):
            torch_internals.zero_all(self._grads())

    def train(self, run: Pass, shard: Any, context: ReplicaContext, key: Key, allowed: bool = True) -> Outcome:
        """Run a training pass eagerly or, if that is `allowed` and due for its `key`, capture, check or replay it.

        The outcome and the gradients are right even if it sets `failure`.
        """
        first = key[2]
        visit = key, threading.get_ident()  # a thread cannot make its cuDNN and cuBLAS handles while it captures
        suspended = torch_internals.compiler_suspended()  # the pass would run other code than the graph's
        graph = self._graphs.get(key) if allowed else None
        if graph is not None and not graph.checked:
            if not suspended:
                return self._check(graph, run, shard, context, first)
            graph = None
        elif allowed and graph is None and visit in self._seen and not suspended and self._may_capture(first):
            with exclusively():
                graph = self._capture(run, shard, key)
            if graph and graph.segments.halves:  # it must match a first pass, so it is not used before its check
                graph = None
            elif graph and self._policy.judges:  # its Python may run twice in a step, so no unchecked replay is used
                return self._check(graph, run, shard, context, first)
        self.prepare(graph, first)
        if graph is None:
            compiled = torch_internals.graphs_compiled()
            outcome = self._eager_step(run, shard, context.exchange, first)
            # Nothing can be compiled in a capture, and a pass that compiled may have changed what its guards look at.
            if not suspended and compiled == torch_internals.graphs_compiled() and len(self._seen) < _MOST_SHAPES:
                self._seen.add(visit)
            return outcome
        graph.load(shard)
        graph.segments.replay(context.exchange)
        self._policy.replayed()
        return graph.outcome()

    def _may_capture(self, first: bool) -> bool:
        """The first graph must be of a step's first pass, as it replaces the gradients."""
        return self.has_room() and (first or bool(self._graphs))

    def _eager_step(self, run: Pass, shard: Any, exchange: Exchange, first: bool) -> Outcome:
        """`eagerly`, for a training pass that adds to the graphs' gradients, if there are any."""
        before = self._versions()
        outcome = self.eagerly(run, shard, exchange)
        if self._graphs and not self._reached_the_same_weights(before) and first:
            # One device would have no gradient for a weight that it skipped, and here there are zeros.
            pairs = zip(self._replica.grads, before, self._versions(), strict=True)
            self._replica.grads = [None if old == new else grad for grad, old, new in pairs]
        return outcome

    def _versions(self) -> list[int | None]:
        versions = iter(torch_internals.versions(self._grads()))
        return [None if grad is None else next(versions) for grad in self._replica.grads]

    def _reached_the_same_weights(self, before: list[int | None]) -> bool:
        """Whether the pass since `before` added to each of the graphs' gradients, and made no other."""
        pairs = zip(before, self._versions(), strict=True)
        if not (same := all(new is None if old is None else new != old for old, new in pairs)):
            self._differs("they reach other weights")
        return same

    def _differs(self, how: str) -> None:
        self.failure = self.failure or (
            f"a replay differs from the eager step ({how}). It skips Python, so the model or the loss probably "
            "branches or counts there"
        )

    def _grads(self) -> list[Tensor]:
        return [grad for grad in self._replica.grads if grad is not None]

    def _live_blocks(self) -> set[int]:
        if max(pool := self._pool.id) <= _SMALL_INT:
            segments = self._pool.snapshot()
        else:  # that call drops a reference to the id, which corrupts Python's heap (pytorch/pytorch#196366)
            segments = [each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == pool]
        return {b["address"] for s in segments for b in s["blocks"] if b["state"] == "active_allocated"}

    def _drop_if_overlapped(self) -> None:
        """A replay would overwrite whatever an eager pass left alive in the pool, such as a new cache."""
        if self._borrowed and self._graphs and not self._live_blocks() <= self._held:
            self._clear()
        self._borrowed = False

    def _capture(self, run: Pass, shard: Any, key: Key) -> Graph | None:
        """The first graph `writes` the gradients, which saves zeroing and adding. All later passes add to those.

        A capture computes nothing, so after a failure the pass can simply be run eagerly.
        """
        replica, stream = self._replica, self._replica.stream
        if writes := not self._graphs:
            replica.drop_grads()
        static, segments = pytree.map_tensors(stream.load, shard), SegmentedGraph(self._devices)
        weights, grads, versions = [weight.data for weight in replica.weights], list(replica.grads), self._versions()
        torch.cuda.synchronize(stream.device)
        try:
            with own_casts():
                outcome = segments.capture(lambda cut: run(static, cut), self._pool, stream.device)
        except Exception as error:
            if self._policy.strict and isinstance(error, torch.OutOfMemoryError):
                raise
            self.failure = cannot_capture(error)
            traceback.clear_frames(error.__traceback__)  # they hold tensors that were never computed
            end_capture(stream.device)
        self._anchor = segments.graphs[0] if segments.graphs else self._anchor
        for weight, data in zip(replica.weights, weights, strict=True):
            if weight.data_ptr() != data.data_ptr():
                weight.data, self.failure = data, "the forward pass moves weights, as flatten_parameters() does"
        if self.failure or not (writes or self._reached_the_same_weights(versions)):
            replica.grads = grads
            return None
        self._held, self.may_have_grown = self._live_blocks(), True
        graph = self._graphs[key] = Graph(segments, pytree.tensors(static), outcome, writes)
        return graph

    def _check(self, graph: Graph, run: Pass, shard: Any, context: ReplicaContext, first: bool) -> Outcome:
        """Compare a replay with an eager pass from the same state. The replay reuses the latter's all-reduces."""
        grads, points = self._grads(), deque(graph.segments.sync_points)
        earlier = [] if first else _on_host(grads)
        rewind = self._kept(context)

        def recording(key: Hashable, local: Tensor, reduce: Reduce) -> Tensor:
            result = context.exchange(key, local, reduce)
            if points and points[0].key == key:
                points.popleft().set_result(result)
            else:
                self._differs("they reach other BatchNorm layers")
            return result

        def recorded(key: Hashable, local: Tensor, reduce: Reduce) -> Tensor:
            return reduce(points.popleft().gathered)

        torch_internals.zero_all(grads)
        outcome = self._eager_step(run, shard, recording, first)
        if points:
            self._differs("they reach other BatchNorm layers")
        self._drop_if_overlapped()
        if self._graphs and not self.failure and (eager := fingerprint(outcome.sums, grads)).finite:  # or it waits
            # Python that was not judged may count its calls, so it must not run again if the replay is wrong.
            results = None if self._policy.judges or self._policy.strict else (_on_host(grads), self._kept(context))
            rewind()
            torch_internals.zero_all(grads)
            graph.load(shard)
            graph.segments.replay(None)
            replayed = fingerprint(graph.written.sums, grads)
            graph.checked = replayed.agrees(eager, self._tolerance)
            if graph.checked:
                outcome = graph.outcome()
                self._policy.in_use()
            else:
                self._differs(f"loss {replayed.loss:.6g} against {eager.loss:.6g}")
            if results and self.failure:
                for grad, kept in zip(grads, results[0], strict=True):
                    grad.copy_(kept)
                results[1]()
            elif self._policy.judges and self.failure:
                rewind()
                torch_internals.zero_all(grads)
                points.extend(graph.segments.sync_points)
                outcome = self.eagerly(run, shard, recorded)
        for grad, before in zip(grads, earlier, strict=False):
            grad.add_(before.to(grad.device))
        return outcome._replace(ready={})  # the gradients were not final at those events

    def _kept(self, context: ReplicaContext) -> Callable[[], None]:
        """A function that puts what a pass writes, and the generator, back as they are now."""
        buffers, random_state = BufferBackup(self._replica.modules, also=self._replica.written), context.rng.state()
        buffers.save()
        # A write through `.data` may have left no trace so far.
        tensors = self._replica.state.watched.values() if self._policy.writes_to_model else ()
        dense = [tensor.data for tensor in tensors if tensor.layout == torch.strided and 0 not in tensor.stride()]
        values = _on_host(dense)

        def put_back() -> None:
            for tensor, value in zip(dense, values, strict=True):
                tensor.copy_(value)
            buffers.restore()
            context.rng.restore(random_state)

        return put_back


def _on_host(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.to("cpu", copy=True) for tensor in tensors]
