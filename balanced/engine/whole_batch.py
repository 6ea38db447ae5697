"""The passes of a `WholeBatchLoss` on persistent replicas."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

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
from balanced.replication.sync_batchnorm.functional import Normalise, sync_per_replica
from balanced.replication.sync_batchnorm.layers import PassMoments, uses_batch_statistics
from balanced.utils import pytree
from balanced.whole_batch.features import FeatureGrads, Features, GatheredLoss
from balanced.whole_batch.loss import WholeBatchLoss
from balanced.whole_batch.schedule import BatchPasses, Surrogate

T = TypeVar("T")
_NO_SUMS = Sums((), torch.zeros(0, device="cpu"))  # of a pass other than the loss's


class _Shard(NamedTuple):
    """One replica's rows of one micro-batch, still on the batch's device."""

    position: int  # among all shards of the batch
    rows: int
    value: Any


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
        self._synced = replica_set.batchnorm == "sync" and uses_batch_statistics(replica_set.master.layers)
        positions = count()
        self._shards = [
            {
                replica: _Shard(next(positions), share, cut(batch, span, self.size, dim))
                for replica, span, share in zip(replica_set.replicas, micro, shares, strict=True)
                if share
            }
            for micro, shares in zip(rows, self.micro_batches, strict=True)
        ]
        self._contexts: dict[DeviceStream, ReplicaContext] = {}  # of the jobs that are running
        self._wrote = False
        self.outcomes: Passes = []

    def forward(self) -> list[Features]:
        found: list[Features] = []
        for shards, shares in zip(self._shards, self.micro_batches, strict=True):
            results = self._run(partial(self._forward, shards), shares)
            found += [features for features, _ in results.values()]
            self.outcomes.append({r: Outcome(_NO_SUMS, moments, {}) for r, (_, moments) in results.items()})
        return found

    def rewind(self) -> None:
        self.outcomes.clear()  # running statistics move only when these are pooled
        if self._restore and (self._wrote or self._set.coherence.tracker.unpooled):
            self._restore()

    def loss(self, shards: Sequence[Features]) -> list[FeatureGrads]:
        master, streams = self._set.master, self._set.streams
        gathered = GatheredLoss(self.task.loss, shards, master.stream)

        def job(replica: Replica, sync: Normalise | None, shares: Sequence[int]) -> Outcome:
            outcome = (replica.train if self.training else replica.evaluate)(None, sync, shares, loss_fn=gathered)
            return outcome._replace(sums=replace(outcome.sums, outputs=gathered.outputs))

        self.outcomes.append(self._run(job, [self.size] + [0] * (len(streams) - 1)))
        if not self.training:
            return []
        barrier(streams)
        grads = [_sent(own, master.stream, x.stream) for own, x in zip(gathered.gradients(), shards, strict=True)]
        barrier(streams)
        return grads

    def backward(self, surrogate: Surrogate) -> None:
        for shards, shares in zip(self._shards, self.micro_batches, strict=True):
            self.outcomes.append(self._run(partial(self._backward, surrogate, shards), shares))

    def _features(self, stream: DeviceStream, shard: _Shard, model: nn.Module) -> Features:
        return self.features(model, pytree.map_tensors(stream.load, shard.value), shard.rows, stream)

    def _forward(
        self, shards: dict[Replica, _Shard], replica: Replica, sync: Normalise | None, shares: Sequence[int]
    ) -> tuple[Features, PassMoments]:
        return replica.forward(partial(self._features, replica.stream, shards[replica]), sync, shares)

    def _backward(
        self,
        surrogate: Surrogate,
        shards: dict[Replica, _Shard],
        replica: Replica,
        sync: Normalise | None,
        shares: Sequence[int],
    ) -> Outcome:
        def loss_fn(model: nn.Module, shard: _Shard) -> tuple[Tensor, int]:
            return surrogate(shard.position, partial(self._features, replica.stream, shard, model)), 0

        return replica.train(shards[replica], sync, shares, loss_fn=loss_fn)._replace(sums=_NO_SUMS)

    def _run(
        self, job: Callable[[Replica, Normalise | None, Sequence[int]], T], shares: Sequence[int]
    ) -> dict[Replica, T]:
        """Run `job` on each replica that has a share, and copy what that wrote to all."""
        replicas, coherence = self._set.replicas, self._set.coherence
        active = {replica.stream: share for replica, share in zip(replicas, shares, strict=True) if share}
        synced = self._synced and len(active) > 1

        def in_context(context: ReplicaContext) -> T:
            self._contexts[context.stream] = context
            sync = sync_per_replica(partial(_exchange, self._contexts, context.stream)) if synced else None
            return job(replicas[context.stream.index], sync, shares)

        watches = coherence.watch(shares)
        results = self._threads.run(in_context, active, sync=synced, training=self.training)
        self._wrote |= coherence.reconcile(watches, shares, replayed=False)
        return {replicas[stream.index]: result for stream, result in zip(active, results, strict=True)}


def _exchange(
    contexts: dict[DeviceStream, ReplicaContext], stream: DeviceStream, key: Hashable, tensor: Tensor, reduce: Reduce
) -> Tensor:
    """SyncBatchNorm's all-reduce in the job that is running: a kept graph's backward pass is a later one."""
    return contexts[stream].exchange(key, tensor, reduce)


def _sent(grads: FeatureGrads, source: DeviceStream, target: DeviceStream) -> FeatureGrads:
    """`grads` in `target`'s own memory. Call it between barriers."""
    arrived = iter(copies([grad for grad in grads if grad is not None], source, target))
    return [None if grad is None else next(arrived) for grad in grads]
