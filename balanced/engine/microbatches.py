"""Running a batch on a team's replicas, one micro-batch after another."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

from balanced.core.batch import cut
from balanced.core.devices import DeviceStream
from balanced.core.split import Splitter
from balanced.engine.cuda_graphs.cache import Graph, no_collection
from balanced.engine.cuda_graphs.segments import replay_together
from balanced.engine.replica import Outcome, Replica
from balanced.engine.replica_set import Passes, ReplicaSet
from balanced.replication.parallel_apply import ReplicaContext, ReplicaThreads
from balanced.replication.replicate import evaluating
from balanced.replication.sync_batchnorm.functional import Exchange, syncing_both_ways
from balanced.replication.sync_batchnorm.layers import uses_batch_statistics
from balanced.utils import pytree


@dataclass(frozen=True)
class _Micro:
    shards: dict[Replica, Any]  # of those that have rows
    shares: list[int]
    meet: bool
    firsts: set[Replica]  # for which it is the step's first pass


class MicroBatchRunner:
    def __init__(self, replica_set: ReplicaSet, dim: int) -> None:
        self._replica_set, self._dim, self._threads = (
            replica_set,
            dim,
            ReplicaThreads([stream.device for stream in replica_set.streams]),
        )

    def close(self) -> None:
        self._threads.close()

    def train(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        for replica in self._replica_set.replicas:
            replica.follow_scale()
        modes = self._replica_set.master.state.modes()
        for graphs in self._replica_set.graphs.values():
            graphs.follow_modes(modes)
        return self._run(batch, size, splitter, training=True)

    def evaluate(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        with ExitStack() as stack:
            for replica in self._replica_set.replicas:
                stack.enter_context(evaluating(replica.modules))
            return self._run(batch, size, splitter, training=False)

    def _run(self, batch: Any, size: int, splitter: Splitter, training: bool) -> Passes:
        passes: Passes = []
        whole_batch = self._replica_set.batchnorm == "sync" and uses_batch_statistics(self._replica_set.master.layers)
        fresh, coherence = set(self._replica_set.replicas), self._replica_set.coherence
        for rows in splitter.rows(size):
            shares = [span.stop - span.start for span in rows]
            shards = {
                r: cut(batch, rows[i], size, self._dim) for i, r in enumerate(self._replica_set.replicas) if shares[i]
            }
            micro = _Micro(shards, shares, whole_batch and len(shards) > 1, fresh & shards.keys())
            watches = coherence.watch(shares) if coherence.auditing else []
            if not (outcomes := self._replay(micro) if training else None):
                watches = watches or coherence.watch(shares)
                outcomes = self._in_threads(micro, training)
            coherence.reconcile(watches, shares, replayed=training and bool(self._replica_set.graphs))
            passes.append(dict(zip(shards, outcomes, strict=True)))
            fresh -= micro.firsts
        return passes

    def _replay(self, micro: _Micro) -> list[Outcome] | None:
        """The quick way, for when every replica has its graph ready."""
        ready: dict[Replica, Graph] = {}
        for replica, shard in micro.shards.items():
            graphs = self._replica_set.graphs.get(replica.stream)
            if graphs is None or not (graph := graphs.ready(shard, micro.meet, replica in micro.firsts)):
                return None
            ready[replica] = graph
        if len({graph.chain.keys for graph in ready.values()}) > 1:
            return None

        def start(stream: DeviceStream) -> None:
            replica = self._replica_set.replicas[stream.index]
            self._replica_set.graphs[stream].prepare(ready[replica], replica in micro.firsts)
            ready[replica].load(micro.shards[replica])

        with self._threads.seeded(replica.stream for replica in ready):
            replay_together({replica.stream: graph.chain for replica, graph in ready.items()}, start)
        outcomes = []
        for replica, graph in ready.items():
            with replica.stream.scope():
                outcomes.append(graph.outcome())
        return outcomes

    def _in_threads(self, micro: _Micro, training: bool) -> list[Outcome]:
        def job(context: ReplicaContext) -> Outcome:
            replica, graphs = (
                self._replica_set.replicas[context.stream.index],
                self._replica_set.graphs.get(context.stream),
            )
            shard = micro.shards[replica]

            def run(loaded: Any, exchange: Exchange) -> Outcome:
                sync = syncing_both_ways(exchange) if micro.meet else None
                if training:
                    return replica.train(loaded, sync, micro.shares, cache_casts=graphs is None)
                return replica.evaluate(loaded, sync, micro.shares)

            if graphs is None:
                if training and replica in micro.firsts:
                    replica.drop_grads()
                return run(pytree.map_tensors(context.stream.load, shard), context.exchange)
            if training:
                return graphs.train(run, shard, context, micro.meet, replica in micro.firsts)
            return graphs.eagerly(run, shard, context.exchange)

        active = {replica.stream: micro.shares[replica.stream.index] for replica in micro.shards}
        with no_collection() if self._replica_set.graphs else nullcontext():
            return self._threads.run(
                job, active, meet=micro.meet, inline=bool(self._replica_set.graphs), training=training
            )
