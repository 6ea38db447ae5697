"""The passes of a `WholeBatchLoss` on persistent replicas."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from balanced.comm.collectives import Reduce
from balanced.comm.copy import copies
from balanced.core.batch import cut
from balanced.core.devices import DeviceStream, barrier
from balanced.core.metrics import Sums
from balanced.engine.replica import Outcome, Replica
from balanced.engine.replica_set import Passes, ReplicaSet
from balanced.replication.parallel_apply import ReplicaContext, ReplicaThreads
from balanced.replication.sync_batchnorm.functional import Exchange, Normalise, sync_per_replica
from balanced.replication.sync_batchnorm.layers import PassMoments, uses_batch_statistics
from balanced.utils import pytree
from balanced.whole_batch.features import FeatureGrads, Features, GatheredLoss
from balanced.whole_batch.loss import WholeBatchLoss
from balanced.whole_batch.schedule import BatchPasses, Surrogate

Outcomes = dict[Replica, Outcome]
_NO_SUMS = Sums((), torch.zeros(0, device="cpu"))  # of a pass other than the loss's
NOTHING = Outcome(_NO_SUMS, PassMoments(), {})


class Shard(NamedTuple):
    """One replica's rows of one micro-batch, still on the batch's device."""

    position: int  # among all shards of the batch
    value: Any


class Micro(NamedTuple):
    """One micro-batch."""

    shards: dict[Replica, Shard]  # of those that have rows
    shares: Sequence[int]
    sync: bool  # whether BatchNorm is synchronised


def with_features(outcome: Outcome, features: Features) -> Outcome:
    """`outcome`, with a shard's features as its only output."""
    return outcome._replace(sums=replace(outcome.sums, outputs=(features,)))


class ReplicaPasses(BatchPasses):
    """The master takes the loss in a pass of its own, even if it has no rows. `outcomes` is what the engine pools."""

    def __init__(
        self,
        task: WholeBatchLoss,
        replica_set: ReplicaSet,
        threads: ReplicaThreads,
        batch: Any,
        rows: Sequence[Sequence[slice]],
        dim: int,
        restore: Callable[[], None] | None,
    ) -> None:
        """`rows` has each device's in each micro-batch. `restore` puts the buffers back, and is None in evaluation."""
        super().__init__(task, [[span.stop - span.start for span in micro] for micro in rows], restore is not None)
        self._set, self._threads, self._restore = replica_set, threads, restore
        synced = replica_set.batchnorm == "sync" and uses_batch_statistics(replica_set.master.layers)
        positions, self._micros = count(), list[Micro]()
        for micro, shares in zip(rows, self.micro_batches, strict=True):
            parts = zip(replica_set.replicas, micro, shares, strict=True)
            shards = {r: Shard(next(positions), cut(batch, span, self.size, dim)) for r, span, share in parts if share}
            self._micros.append(Micro(shards, shares, synced and len(shards) > 1))
        self._exchanges: dict[Replica, Exchange] = {}  # of the jobs that are running
        self._wrote = False
        self.outcomes: Passes = []  # of each forward pass, of the loss, and of each backward pass

    def forward(self) -> list[Features]:
        found: list[Features] = []
        for micro in self._micros:
            outcomes = self._forward(micro)
            found += [outcome.sums.outputs[0] for outcome in outcomes.values()]
            self.outcomes.append({replica: each._replace(sums=_NO_SUMS) for replica, each in outcomes.items()})
        return found

    def rewind(self) -> None:
        assert self._restore
        self._restore()
        self._set.coherence.begin_step(training=True)  # or what the second pass writes would count as written twice

    @property
    def _must_rewind(self) -> bool:
        return bool(self._wrote or self._set.coherence.tracker.unpooled)

    @contextmanager
    def rewound(self, module: nn.Module, device: torch.device) -> Iterator[None]:
        """BatchNorm's running statistics need no rewinding, as they move only when the outcomes are pooled."""
        coherence, streams = self._set.coherence, self._set.streams
        if not self._must_rewind:
            yield
            return
        barrier(streams)
        self._set.sync_running_stats([dict.fromkeys(micro.shards, NOTHING) for micro in self._micros])  # the unpooled
        barrier(streams)
        with super().rewound(module, device):
            yield
            barrier(streams)
        coherence.realign()

    def loss(self, shards: Sequence[Features]) -> list[FeatureGrads]:
        master, streams = self._set.master, self._set.streams
        gathered = GatheredLoss(self.task.loss, shards, master.stream)
        shares = [self.size] + [0] * (len(streams) - 1)

        def job(replica: Replica, context: ReplicaContext) -> Outcome:
            outcome = self._take_loss(gathered, shares)
            return outcome._replace(sums=replace(outcome.sums, outputs=gathered.outputs))

        self.outcomes.append(self._run(job, shares, sync=False))
        if not self.training:
            return []
        barrier(streams)
        grads = [sent(own, master.stream, x.stream) for own, x in zip(gathered.gradients(), shards, strict=True)]
        barrier(streams)
        return grads

    def backward(self, surrogate: Surrogate) -> None:
        for index in self._backward_order():
            outcomes, first = self._backward(self._micros[index], surrogate), self.outcomes[index]
            # All replicas' moments go in one place, before the loss's. A replay has none until its end.
            for replica, outcome in outcomes.items():
                earlier = PassMoments() if surrogate.kept is None else first[replica].moments
                with replica.stream.scope():
                    first[replica] = NOTHING._replace(moments=_joined(earlier, outcome.moments))
            self.outcomes.append({replica: NOTHING._replace(ready=each.ready) for replica, each in outcomes.items()})

    def _backward_order(self) -> Sequence[int]:
        return range(len(self._micros))

    def _take_loss(self, gathered: GatheredLoss, shares: Sequence[int]) -> Outcome:
        master = self._set.master
        return (master.train if self.training else master.evaluate)(None, None, shares, loss_fn=gathered)

    def _forward(self, micro: Micro) -> Outcomes:
        def job(replica: Replica, context: ReplicaContext) -> Outcome:
            loaded = pytree.map_tensors(replica.stream.load, micro.shards[replica].value)
            return self._forward_pass(micro, replica, loaded, context.exchange)

        return self._run(job, micro.shares, micro.sync)

    def _forward_pass(self, micro: Micro, replica: Replica, loaded: Any, exchange: Exchange) -> Outcome:
        run = partial(self._features, micro, replica, loaded)
        features, moments = replica.forward(run, self._sync(micro, replica, exchange), micro.shares)
        return with_features(NOTHING._replace(moments=moments), features)

    def _backward(self, micro: Micro, surrogate: Surrogate) -> Outcomes:
        def job(replica: Replica, context: ReplicaContext) -> Outcome:
            def loss_fn(model: nn.Module, shard: Shard) -> tuple[Tensor, int]:
                def again() -> Features:
                    return self._features(micro, replica, pytree.map_tensors(replica.stream.load, shard.value), model)

                return surrogate(shard.position, again), 0

            sync = self._sync(micro, replica, context.exchange)
            return replica.train(micro.shards[replica], sync, micro.shares, loss_fn=loss_fn)

        return self._run(job, micro.shares, micro.sync)

    def _features(self, micro: Micro, replica: Replica, loaded: Any, model: nn.Module) -> Features:
        return self.features(model, loaded, micro.shares[replica.stream.index], replica.stream)

    def _sync(self, micro: Micro, replica: Replica, exchange: Exchange) -> Normalise | None:
        """SyncBatchNorm for a pass. From here on the replica's layers use `exchange`, also in an earlier pass."""
        self._exchanges[replica] = exchange
        return sync_per_replica(partial(_exchange, self._exchanges, replica)) if micro.sync else None

    def _run(self, job: Callable[[Replica, ReplicaContext], Outcome], shares: Sequence[int], sync: bool) -> Outcomes:
        """Run `job` on each replica that has a share, and copy what that wrote to all."""
        replicas, coherence = self._set.replicas, self._set.coherence
        active = {replica.stream: share for replica, share in zip(replicas, shares, strict=True) if share}
        watches, inline = coherence.watch(shares), bool(self._set.graphs)
        try:
            results = self._threads.run(
                lambda context: job(replicas[context.stream.index], context),
                active,
                sync=sync,
                inline=inline,
                training=self.training,
            )
        finally:
            self._exchanges.clear()
        self._wrote |= coherence.reconcile(watches, shares, replayed=inline and self.training)
        return {replicas[stream.index]: result for stream, result in zip(active, results, strict=True)}


def _joined(first: PassMoments, later: PassMoments) -> PassMoments:
    """The moments of a forward pass and of its backward pass, in which a checkpoint calls layers again."""
    if first.stacked is None or later.stacked is None:
        return later if first.stacked is None else first
    made = Counter(layer for _, layer in first.calls)
    calls = tuple((made[layer] + earlier, layer) for earlier, layer in later.calls)
    return PassMoments(first.calls + calls, torch.cat([first.stacked, later.stacked], 1))


def _exchange(
    exchanges: dict[Replica, Exchange], replica: Replica, key: Hashable, tensor: Tensor, reduce: Reduce
) -> Tensor:
    """SyncBatchNorm's all-reduce in the job that is running: a kept graph's backward pass is a later one."""
    return exchanges[replica](key, tensor, reduce)


def sent(grads: FeatureGrads, source: DeviceStream, target: DeviceStream) -> FeatureGrads:
    """`grads` in `target`'s own memory. Call it between barriers."""
    arrived = iter(copies([grad for grad in grads if grad is not None], source, target))
    return [None if grad is None else next(arrived) for grad in grads]
