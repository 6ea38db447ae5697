"""The passes of a `WholeBatchLoss` as CUDA graphs. Its `loss` stays eager.

A shard has one graph: `forward`, and the backward pass from given gradients of the features. It is cut in two at the
features. One pass replays a half on each side of the loss, and two passes replay the first half and then both. The
last micro-batch needs no second pass, as its activations are still in the graphs' memory after the loss.
A graph is captured and checked as a whole, so a step that does either takes two passes.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from balanced.core.devices import DeviceStream, barrier
from balanced.engine.cuda_graphs.cache import Graph, GraphCache, Key, no_collection
from balanced.engine.cuda_graphs.segments import SegmentedGraph, halve, replay_together
from balanced.engine.cuda_graphs.transformers_path import transformers_told
from balanced.engine.cuda_graphs.watch import PassWatch
from balanced.engine.replica import Outcome, Replica
from balanced.engine.whole_batch import NOTHING, Micro, Outcomes, ReplicaPasses, sent, with_features
from balanced.memory.block_checkpoint import cut_before_backward, draws
from balanced.replication.parallel_apply import ReplicaContext
from balanced.replication.sync_batchnorm.functional import Exchange
from balanced.utils import pytree, torch_internals
from balanced.utils.second_pass import in_second_pass
from balanced.whole_batch.features import FeatureGrads, Features, GatheredLoss, surrogate_loss
from balanced.whole_batch.schedule import Surrogate

Step = Callable[[Replica, Graph], Any]
_REDRAWS = (
    "the backward pass of a WholeBatchLoss draws random numbers, as torch.utils.checkpoint does for dropout, and a "
    "replay cannot rewind them. The recompute setting can take its place"
)


@dataclass
class LossUse:
    """Which features and weights the loss gave a gradient in the last step. The graphs hold for those alone."""

    last: Hashable = None


class _NoDraws(torch_internals.TorchDispatchMode):
    """Fails a cache if a backward pass draws. The comparison with a replay would hardly show other dropout masks."""

    supports_higher_order_operators = True

    def __init__(self, cache: GraphCache) -> None:
        super().__init__()
        self._cache = cache

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if draws(func, args, kwargs or {}) and not in_second_pass():
            self._cache.failure = _REDRAWS
        return func(*args, **(kwargs or {}))


class ReplayedPasses(ReplicaPasses):
    """`ReplicaPasses` for replicas of which some have a `GraphCache`. Run a training step's inside `deciding`."""

    @contextmanager
    def deciding(self, use: LossUse) -> Iterator[None]:
        """Both passes must run the same code, so the policy is asked before the step, and told only after it."""
        self._use, self._keys, self._watches = use, dict[int, Key](), dict[int, PassWatch]()  # by position
        self._halfway: list[Replica] = []  # whose graphs hold the activations of the last micro-batch
        self._loss_grads: dict[int, Tensor] = {}  # by the weight's position
        self._wrote = bool(self._set.coherence.tracker.written)  # a replay's writes leave no trace
        seen: set[Replica] = set()
        for micro in self._micros:
            for replica, (position, value) in micro.shards.items():
                if cache := self._cache(replica):
                    key = self._keys[position] = cache.look_up(value, micro.sync, replica not in seen)[0]
                    new = all(self._keys[other][1] != key[1] for other in self._watches)
                    if self._allowed(position):
                        self.once &= not cache.is_due(key)
                    elif new and (watch := self._set.watch(replica, key[1], value)):
                        self._watches[position] = watch
                seen.add(replica)
        yield
        self._set.after_passes([(self._keys[position][1], watch) for position, watch in self._watches.items()])

    def _cache(self, replica: Replica) -> GraphCache | None:
        return self._set.graphs.get(replica.stream)

    def _allowed(self, position: int) -> bool:
        failed = any(cache.failure for cache in self._set.graphs.values())
        return not failed and self._set.policy.allows(self._keys[position][1])

    def _ready(self, micro: Micro, replicas: Sequence[Replica]) -> dict[Replica, Graph]:
        """The checked graphs of these replicas. It drops a cache's graphs if eager activations lie in their memory."""
        ready = {}
        for replica in filter(self._cache, replicas):
            position, value = micro.shards[replica]
            graph = self._set.graphs[replica.stream].look_up(value, micro.sync, self._keys[position][2])[1]
            if graph and self._allowed(position):
                ready[replica] = graph
        return ready

    def _forward(self, micro: Micro) -> Outcomes:
        def eagerly(replica: Replica, context: ReplicaContext) -> Outcome:
            (position, value), cache = micro.shards[replica], self._cache(replica)
            run = partial(self._forward_pass, micro, replica)
            if cache is None:
                return run(pytree.map_tensors(replica.stream.load, value), context.exchange)
            if not self.training:
                return cache.eagerly(run, value, context.exchange)

            def as_in_a_graph(loaded: Any, exchange: Exchange) -> Outcome:
                """With gradients also in a first pass, for the same kernels and the same differentiable features."""
                with torch.enable_grad(), self._watching(position if self.once else None, exchange) as unwatched:
                    outcome = run(loaded, unwatched)
                return outcome if self.once else with_features(outcome, outcome.sums.outputs[0].detached())

            return cache.eagerly(as_in_a_graph, value, context.exchange)

        def load(replica: Replica, graph: Graph) -> None:
            _load(graph.inputs, micro.shards[replica].value)

        def features(replica: Replica, graph: Graph) -> Outcome:
            return with_features(NOTHING, pytree.map_tensors(torch.clone, graph.written.sums.outputs[0]))

        if not self.training:
            with no_collection():
                return self._run(eagerly, micro.shares, micro.sync)
        ready = self._ready(micro, list(micro.shards))
        self._halfway = list(ready)
        return self._replay(micro, ready, 0, load, features, eagerly)

    def _take_loss(self, gathered: GatheredLoss, shares: Sequence[int]) -> Outcome:
        """The gradients of the loss's own weights are kept apart, as a graph may overwrite the master's."""
        master = self._set.master
        before = master.grads, master.derived
        master.grads, master.derived = [None] * len(master.weights), {}
        try:
            outcome = super()._take_loss(gathered, shares)
            self._loss_grads = {i: grad for i, grad in enumerate(master.grads) if grad is not None}
        finally:
            master.grads, master.derived = before
        return outcome._replace(ready={})

    def loss(self, shards: Sequence[Features]) -> list[FeatureGrads]:
        try:
            grads = super().loss(shards)
        except torch.OutOfMemoryError:
            # With no activations held, only the graphs' pool is in the way. It would be in each retry too.
            if not (self._set.policy.strict or (self.once and self.training)):
                self._set.policy.give_up("their memory leaves too little for the loss of the WholeBatchLoss")
            raise
        if not self.training:
            return grads
        use = tuple(grad is None for grad in grads[0]), tuple(self._loss_grads)
        if self._use.last not in (None, use):
            self._set.forget_graphs()
        self._use.last = use
        if any(grad.is_sparse for grad in self._loss_grads.values()):
            next(iter(self._set.graphs.values())).failure = "the loss gives a weight a sparse gradient"
        self.once &= len(self._ready(self._micros[-1], self._halfway)) == len(self._halfway)
        return grads

    def backward(self, surrogate: Surrogate) -> None:
        super().backward(surrogate)
        master, taker = self._set.master, next(iter(self._micros[0].shards))
        idle = all(master not in micro.shards for micro in self._micros)
        if idle and (cache := self._cache(master)) and any(grad is not None for grad in master.grads):
            with master.stream.scope():
                cache.prepare(None, first=True)  # the engine counts its gradients, as it took the loss
        if self._loss_grads:
            self._add_loss_grads(taker)

    def _backward_order(self) -> Sequence[int]:
        """The last micro-batch first, if its activations are still there and nothing that they refer to was written."""
        *earlier, last = order = super()._backward_order()
        if self.once:
            return order
        keys, halfway, self._halfway = self._keys, self._halfway, []
        if self._must_rewind or len(halfway) < len(self._micros[last].shards) or not self._all_ready():
            return order
        # A replica's first micro-batch then has to add to the gradients, which takes another graph than its own.
        shards = [(r, micro.shards[r].position) for micro in self._micros[:last] for r in halfway if r in micro.shards]
        overtaken = {position: replica for replica, position in shards if keys[position][2]}
        self._keys = keys | {position: (*keys[position][:2], False) for position in overtaken}
        if not self._all_ready():
            self._keys = keys
            return order
        for replica in overtaken.values():
            with replica.stream.scope():
                self._set.graphs[replica.stream].prepare(None, first=True)
        self._halfway = halfway
        return [last, *earlier]

    def _all_ready(self) -> bool:
        return all(len(self._ready(micro, list(micro.shards))) == len(micro.shards) for micro in self._micros)

    def _add_loss_grads(self, taker: Replica) -> None:
        master, grads = self._set.master, list(self._loss_grads.values())
        barrier([master.stream, taker.stream])
        arrived = grads if taker is master else sent(grads, master.stream, taker.stream)
        barrier([master.stream, taker.stream])
        with taker.stream.scope(), torch.no_grad():
            for i, grad in zip(self._loss_grads, arrived, strict=True):
                assert grad is not None
                if (own := taker.grads[i]) is None or own.is_sparse:
                    taker.grads[i] = grad if own is None else grad + own
                    taker.derived.clear()
                else:
                    own.add_(grad)
        late = {taker.layer_groups[i] for i in self._loss_grads}  # they were not final at their events
        last = next(micro for micro in reversed(self.outcomes) if taker in micro)
        last[taker] = last[taker]._replace(ready={g: e for g, e in last[taker].ready.items() if g not in late})

    def _backward(self, micro: Micro, surrogate: Surrogate) -> Outcomes:
        kept = surrogate.kept
        resumed = bool(kept or (self._halfway and micro is self._micros[-1]))

        def inputs(replica: Replica) -> tuple[Any, FeatureGrads]:
            position, value = micro.shards[replica]
            return None if resumed else value, surrogate.grads[position]

        def in_python(replica: Replica, context: ReplicaContext) -> Outcome:
            position = micro.shards[replica].position
            run = partial(self._training_pass, micro, replica, kept[position] if kept else None)
            if (cache := self._cache(replica)) is None:
                return run([], pytree.map_tensors(replica.stream.load, inputs(replica)), context.exchange)
            key, allowed = self._keys[position], not kept and self._allowed(position)
            modes = [_NoDraws(cache)] if allowed and cache.is_due(key) else []
            return cache.train(partial(run, modes), inputs(replica), context, key, allowed)

        def load(replica: Replica, graph: Graph) -> None:
            self._set.graphs[replica.stream].prepare(graph, self._keys[micro.shards[replica].position][2])
            _load(graph.inputs[::-1], pytree.tensors(inputs(replica))[::-1])  # the gradients come last

        ready = self._ready(micro, self._halfway if resumed else list(micro.shards))
        half = 1 if resumed else None
        outcomes = self._replay(micro, ready, half, load, lambda _, graph: graph.outcome(), in_python)
        if surrogate.compare:
            for replica, outcome in outcomes.items():
                with replica.stream.scope():
                    surrogate.compare(micro.shards[replica].position, outcome.sums.outputs[0])
        return outcomes

    def _training_pass(
        self, micro: Micro, replica: Replica, kept: Features | None, modes: list[Any], loaded: Any, exchange: Exchange
    ) -> Outcome:
        """What a graph holds: `forward`, unless its features were `kept`, and the backward pass, under `modes`."""
        shown: list[Features] = []

        def loss_fn(model: nn.Module, inputs: tuple[Any, FeatureGrads]) -> tuple[Tensor, int]:
            features = kept or self._features(micro, replica, inputs[0], model)
            shown.append(replace(features, tensors=[tensor.detach().clone() for tensor in features.tensors]))
            if not halve():
                stack.enter_context(torch_internals.dispatching(modes))
            # Zeros for the loss's weights, so that all passes reach the same ones and their gradients stay in place.
            weights = [replica.weights[i] for i, grad in self._loss_grads.items() if not grad.is_sparse]
            reached = replace(features, tensors=[*features.tensors, *weights])
            return surrogate_loss(reached, [*inputs[1], *map(torch.zeros_like, weights)]), 0

        with self._watching(micro.shards[replica].position, exchange) as unwatched, ExitStack() as stack:
            stack.enter_context(cut_before_backward())
            sync = self._sync(micro, replica, unwatched)
            outcome = replica.train(loaded, sync, micro.shares, cache_casts="if needed", loss_fn=loss_fn)
        return with_features(outcome, shown[0])

    @contextmanager
    def _watching(self, position: int | None, exchange: Exchange) -> Iterator[Exchange]:
        """Around the Python of a shard's pass. It gives the all-reduce that the pass is to use."""
        watch = None if position is None else self._watches.get(position)
        with ExitStack() as stack:
            stack.enter_context(transformers_told(self._set.policy.capture_path))
            if watch:
                stack.enter_context(watch.watching())
            yield watch.unwatched(exchange) if watch else exchange

    def _replay(
        self,
        micro: Micro,
        ready: dict[Replica, Graph],
        half: int | None,
        load: Step,
        result: Step,
        otherwise: Callable[[Replica, ReplicaContext], Outcome],
    ) -> Outcomes:
        """Replay a `half` of each `ready` graph, or both. Threads are needed only if some replica has none."""

        def part(replica: Replica) -> SegmentedGraph:
            return ready[replica].segments if half is None else ready[replica].segments.halves[half]

        def job(replica: Replica, context: ReplicaContext) -> Outcome:
            if replica not in ready:
                return otherwise(replica, context)
            load(replica, ready[replica])
            part(replica).replay(context.exchange)
            outcome: Outcome = result(replica, ready[replica])
            return outcome

        def start(stream: DeviceStream) -> None:
            load(replica := self._set.replicas[stream.index], ready[replica])

        try:
            if ready:
                self._set.policy.replayed()
            if len(ready) < len(micro.shards) or len({part(replica).keys for replica in ready}) > 1:
                with no_collection(), ExitStack() as stack:
                    if self._watches and torch_internals.compiler_loaded():  # compiled code would hide what it reads
                        stack.enter_context(torch.compiler.set_stance("force_eager"))
                    return self._run(job, micro.shares, micro.sync)
            coherence, outcomes = self._set.coherence, {}
            watches = coherence.watch(micro.shares) if coherence.auditing else []
            with self._threads.seeded(replica.stream for replica in ready):
                replay_together({replica.stream: part(replica) for replica in ready}, start)
            for replica in ready:
                with replica.stream.scope():
                    outcomes[replica] = result(replica, ready[replica])
            self._wrote |= coherence.reconcile(watches, micro.shares, replayed=True)
            return outcomes
        finally:
            ready.clear()  # in a traceback, the graphs would outlive their pool


def _load(statics: Sequence[Tensor], value: Any) -> None:
    """Copy the tensors of `value` into the first of a graph's inputs."""
    for static, tensor in zip(statics, pytree.tensors(value), strict=False):
        static.copy_(tensor, non_blocking=True)
