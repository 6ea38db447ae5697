"""Running a batch on the replicas, one micro-batch after another."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from balanced.core.batch import cut
from balanced.core.devices import DeviceStream
from balanced.core.split import Splitter, spans
from balanced.engine.cuda_graphs.cache import Graph, Key, no_collection
from balanced.engine.cuda_graphs.segments import replay_together
from balanced.engine.cuda_graphs.transformers_path import transformers_told
from balanced.engine.cuda_graphs.watch import PassWatch
from balanced.engine.cuda_graphs.whole_batch import LossUse, ReplayedPasses
from balanced.engine.replica import Outcome, Replica
from balanced.engine.replica_set import Passes, ReplicaSet
from balanced.engine.whole_batch import ReplicaPasses
from balanced.replication.parallel_apply import ReplicaContext, ReplicaThreads
from balanced.replication.replicate import evaluating
from balanced.replication.sync_batchnorm.functional import Exchange, sync_per_replica
from balanced.replication.sync_batchnorm.layers import uses_batch_statistics
from balanced.utils import pytree, torch_internals
from balanced.whole_batch.schedule import Schedule


@dataclass(frozen=True)
class _Micro:
    """One micro-batch."""

    shards: dict[Replica, Any]  # of those that have rows
    shares: list[int]
    sync: bool  # whether BatchNorm is synchronised
    firsts: set[Replica]  # for which it is the step's first pass


class MicroBatchRunner:
    """Cuts a batch, and runs each micro-batch on the replicas: as CUDA graphs if all are ready, and else in Python."""

    def __init__(self, replica_set: ReplicaSet, dim: int) -> None:
        self._set, self._dim = replica_set, dim
        self._threads = ReplicaThreads([stream.device for stream in replica_set.streams])
        self._loss_use = LossUse()

    def close(self) -> None:
        self._threads.close()

    def train(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        """The forward and backward passes, after which each replica holds the gradient of its rows."""
        for replica in self._set.replicas:
            replica.follow_scale()
        self._set.follow_python()
        return self._run(batch, size, splitter, training=True)

    def evaluate(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        """The forward passes, in evaluation mode."""
        with ExitStack() as stack:
            for replica in self._set.replicas:
                stack.enter_context(evaluating(replica.modules))
            return self._run(batch, size, splitter, training=False)

    def whole_batch(
        self, schedule: Schedule, restore: Callable[[], None] | None, batch: Any, size: int, splitter: Splitter
    ) -> Passes:
        """`train` for a `WholeBatchLoss`, or without `restore`, which puts the buffers back, `evaluate`."""
        # A validation batch may be larger than a split is for. Its loss is still taken at once.
        most = size if restore else sum(splitter.split or [size])
        micros = [m for start in range(0, size, most) for m in splitter.micro_batches(min(most, size - start))]
        rows = [spans(micro, span.start) for micro, span in zip(micros, spans(list(map(sum, micros))), strict=True)]
        if restore:
            self._set.follow_python()
            self._set.release_grads()
        kind = ReplayedPasses if self._set.graphs else ReplicaPasses
        passes = kind(schedule.task, self._set, self._threads, batch, rows, self._dim, restore)
        with ExitStack() as stack:
            for replica in self._set.replicas:
                if restore:
                    replica.follow_scale()
                else:
                    stack.enter_context(evaluating(replica.modules))
            if restore and isinstance(passes, ReplayedPasses):
                stack.enter_context(passes.deciding(self._loss_use))
            schedule.run(passes)
        return passes.outcomes

    def _run(self, batch: Any, size: int, splitter: Splitter, training: bool) -> Passes:
        passes: Passes = []
        whole_batch = self._set.batchnorm == "sync" and uses_batch_statistics(self._set.master.layers)
        fresh = set(self._set.replicas)
        for rows in splitter.rows(size):
            shares = [span.stop - span.start for span in rows]
            shards = {r: cut(batch, rows[i], size, self._dim) for i, r in enumerate(self._set.replicas) if shares[i]}
            micro = _Micro(shards, shares, whole_batch and len(shards) > 1, fresh & shards.keys())
            passes.append(dict(zip(shards, self._run_micro(micro, training), strict=True)))
            fresh -= micro.firsts
        return passes

    def _run_micro(self, micro: _Micro, training: bool) -> list[Outcome]:
        """One pass of each replica that has rows."""
        coherence, policy, caches = self._set.coherence, self._set.policy, self._set.graphs if training else {}
        watches = coherence.watch(micro.shares) if coherence.auditing else []
        found = {
            replica: cache.look_up(shard, micro.sync, replica in micro.firsts)
            for replica, shard in micro.shards.items()
            if (cache := caches.get(replica.stream))
        }
        keys = {replica: key for replica, (key, _) in found.items()}
        outcomes = self._replay(
            micro, {r: graph for r, (key, graph) in found.items() if graph and policy.allows(key[1])}
        )
        del found  # in a traceback, the graphs would outlive their pool
        if outcomes:
            policy.replayed()
            coherence.replays_write_nothing = policy.judges and policy.left_alone and not policy.writes_to_model
            coherence.reconcile(watches, micro.shares, replayed=True)
            return outcomes
        coherence.before_python()
        watches, watched = watches or coherence.watch(micro.shares), self._to_watch(micro, keys)
        # Compiled code would hide from a watch what it reads.
        with (
            torch.compiler.set_stance("force_eager") if watched and torch_internals.compiler_loaded() else nullcontext()
        ):
            outcomes = self._in_threads(micro, training, keys, watched)
        coherence.reconcile(watches, micro.shares, replayed=bool(caches))
        if keys:
            self._set.after_passes([(keys[replica][1], watch) for replica, watch in watched.items()])
        return outcomes

    def _to_watch(self, micro: _Micro, keys: dict[Replica, Key]) -> dict[Replica, PassWatch]:
        """A watch on one replica for each form of input that needs one."""
        replicas = {key[1]: replica for replica, key in reversed(keys.items())}
        return {r: watch for form, r in replicas.items() if (watch := self._set.watch(r, form, micro.shards[r]))}

    def _replay(self, micro: _Micro, ready: dict[Replica, Graph]) -> list[Outcome] | None:
        """Replay all passes from this thread. None unless every replica has a graph, with the same sync points."""
        if len(ready) < len(micro.shards) or len({graph.segments.keys for graph in ready.values()}) > 1:
            return None

        def start(stream: DeviceStream) -> None:
            replica = self._set.replicas[stream.index]
            self._set.graphs[stream].prepare(ready[replica], replica in micro.firsts)
            ready[replica].load(micro.shards[replica])

        with self._threads.seeded(replica.stream for replica in ready):
            replay_together({replica.stream: graph.segments for replica, graph in ready.items()}, start)
        outcomes = []
        for replica, graph in ready.items():
            with replica.stream.scope():
                outcomes.append(graph.outcome())
        return outcomes

    def _in_threads(
        self, micro: _Micro, training: bool, keys: dict[Replica, Key], watched: dict[Replica, PassWatch]
    ) -> list[Outcome]:
        policy = self._set.policy

        def job(context: ReplicaContext) -> Outcome:
            replica, graphs = self._set.replicas[context.stream.index], self._set.graphs.get(context.stream)
            shard, watch = micro.shards[replica], watched.get(replica)

            def run(loaded: Any, exchange: Exchange) -> Outcome:
                sync = sync_per_replica(watch.unwatched(exchange) if watch else exchange) if micro.sync else None
                if not training:
                    return replica.evaluate(loaded, sync, micro.shares)
                with watch.watching() if watch else nullcontext():
                    return replica.train(loaded, sync, micro.shares, cache_casts="if needed" if graphs else True)

            if graphs is None:
                if training and replica in micro.firsts:
                    replica.drop_grads()
                return run(pytree.map_tensors(context.stream.load, shard), context.exchange)
            if not training:
                return graphs.eagerly(run, shard, context.exchange)
            with transformers_told(policy.capture_path):
                return graphs.train(run, shard, context, keys[replica], policy.allows(keys[replica][1]))

        active = {replica.stream: micro.shares[replica.stream.index] for replica in micro.shards}
        # Nothing is known of evaluation, which may wait for its GPU and so hold up the others.
        inline = bool(self._set.graphs) and (training or not self._set.several_gpus)
        with no_collection() if self._set.graphs else nullcontext():
            return self._threads.run(job, active, sync=micro.sync, inline=inline, training=training)
