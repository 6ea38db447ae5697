"""The replicas of one module: making them, and pooling what their passes gave."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import nn

from balanced.comm.copy import copy_into, fetch
from balanced.core.devices import DeviceStream, barrier
from balanced.core.metrics import LossFn, Sums, total
from balanced.engine.coherence import Coherence
from balanced.engine.cuda_graphs.cache import GraphCache
from balanced.engine.cuda_graphs.forms import hidden_in
from balanced.engine.cuda_graphs.policy import GraphPolicy
from balanced.engine.cuda_graphs.watch import PassWatch
from balanced.engine.flat_weights import wants_flat
from balanced.engine.replica import Outcome, Replica
from balanced.optim.partition import make_layer_groups
from balanced.optim.update import Update
from balanced.replication.replicate import saved_buffers
from balanced.replication.sync_batchnorm.running_stats import pool_running
from balanced.replication.writes.reconcile import copy_tensors
from balanced.replication.writes.tracker import WriteTracker
from balanced.whole_batch.loss import on_each_shard

_CAPTURES_ON = "cuda"
_GRAPH_TOLERANCE = {"fp64": 1e-8, "fp32": 1e-3, "bf16": 2e-2, "fp16": 1e-2}
Passes = list[dict[Replica, Outcome]]  # for each micro-batch


class ReplicaSet:
    """A persistent replica on each device, with its CUDA graphs, kept alike to the user's module (the master)."""

    def __init__(
        self,
        module: nn.Module,
        loss_fn: LossFn,
        streams: Sequence[DeviceStream],
        update: Update,
        batchnorm: str,
        graphs: bool | str,
        left_alone: bool = False,
    ) -> None:
        self.streams, self.batchnorm = streams, batchnorm
        self._module, self._loss_fn, self._update = module, loss_fn, update
        self.policy = GraphPolicy(graphs, module, on_each_shard(loss_fn), left_alone)
        self.graphs: dict[DeviceStream, GraphCache] = {}
        self.several_gpus = len({stream.device for stream in streams if stream.device.type == "cuda"}) > 1
        self._tracker = WriteTracker()
        self._build()

    def _build(self) -> None:
        self.drop_graphs(renew=False)
        self.replicas, home = list[Replica](), self.streams[0]
        barrier(self.streams)
        for stream in self.streams:
            options = self._loss_fn, self._update, self.batchnorm, wants_flat(self.streams)
            self.replicas.append(Replica(stream, home, self._module, *options))
        barrier(self.streams)
        self.master = self.replicas[0]
        if any(map(home.apart_from, self.streams)):
            groups = make_layer_groups([w.nbytes * w.requires_grad for w in self.master.weights], len(self.streams))
            for replica in self.replicas:
                replica.layer_groups = groups
        buffers = {id(getattr(self.master.layers[i], name)) for i, name in saved_buffers(self.master.layers)}
        self._statistics = [path for path, tensor in self.master.state.tensors.items() if id(tensor) in buffers]
        self.drop_graphs()
        self._tracker.track(self.master.state, self.batchnorm, self._loss_fn)
        self.coherence = Coherence(self.replicas, self._tracker, self._forget_graphs)

    def follow_master(self, force: bool = False) -> None:
        """Bring the replicas up to date with what the user did to the module. They may be built anew."""
        if not self.coherence.follow_master(force):
            self._build()

    def follow_python(self) -> None:
        """Before a training step: drop the graphs that would no longer do what the Python does."""
        if not self.graphs:
            return
        self.policy.writes_to_model |= self._tracker.schedule.always and not self.policy.judges  # it names `.data`
        if not self.policy.begin_step():
            self.forget_graphs()
        if not self.policy.enabled:
            self.drop_graphs()
        modes = self.master.state.modes()
        for graphs in self.graphs.values():
            graphs.follow_modes(modes)

    def watch(self, replica: Replica, form: Hashable, shard: Any) -> PassWatch | None:
        """A watch for `replica`'s pass over `shard`, if the policy wants one for that form."""
        others = [module for other in self.replicas if other is not replica for module in other.modules]
        room = self.graphs[replica.stream].has_room()
        if watch := self.policy.watch(form, replica.modules[0], replica.stream.device, others) if room else None:
            watch.habit, watch.several_gpus = watch.habit or hidden_in(shard), self.several_gpus
        return watch

    def after_passes(self, watches: Sequence[tuple[Hashable, PassWatch]]) -> None:
        """Tell the policy what the passes have shown."""
        if failure := next((cache.failure for cache in self.graphs.values() if cache.failure), None):
            if self.policy.strict:
                self.drop_graphs()
            self.policy.failed(failure)
        if not self.policy.after_passes(watches):
            self.forget_graphs()

    def forget_graphs(self) -> None:
        """Have every replica run its Python again, and capture that anew."""
        for stream in self.graphs:
            self._forget_graphs(stream)

    def _forget_graphs(self, stream: DeviceStream) -> None:
        if stream in self.graphs:
            self.graphs[stream].forget()

    def drop_graphs(self, renew: bool = True) -> None:
        """Free all CUDA graphs and their memory. With `renew`, later steps capture new ones."""
        while self.graphs:
            self.graphs.popitem()[1].close()
        if renew and self.policy.enabled:
            tolerance = _GRAPH_TOLERANCE[self._update.precision]
            able = [replica for replica in self.replicas if replica.stream.device.type == _CAPTURES_ON]
            self.graphs = {r.stream: GraphCache(r, len(self.streams), tolerance, self.policy) for r in able}

    def grown(self) -> set[torch.device]:
        """The GPUs whose graphs may have taken more memory since the last call."""
        devices = {stream.device for stream, graphs in self.graphs.items() if graphs.may_have_grown}
        for graphs in self.graphs.values():
            graphs.may_have_grown = False
        return devices

    def release_grads(self) -> None:
        """Free the gradients of the replicas that have no graphs to write to them."""
        for replica in self.replicas:
            if replica.stream not in self.graphs:
                replica.drop_grads()

    def add_up(self, passes: Passes) -> Sums:
        """The sums of all passes, on device 0. Call it between barriers."""
        outcomes = [(r.stream, outcome.sums) for micro in passes for r, outcome in micro.items() if outcome.sums.names]
        home, names = self.master.stream, outcomes[0][1].names
        if any(sums.names != names for _, sums in outcomes):
            total(sums for _, sums in outcomes)  # raises, with the names
        with home.scope():
            values = torch.stack([fetch(sums.values, stream, home) for stream, sums in outcomes]).sum(0)
        return Sums(names, values, tuple(each for _, sums in outcomes for each in sums.outputs))

    def sync_running_stats(self, passes: Passes) -> None:
        """Pool BatchNorm's running statistics, and give them to every replica. Call it between barriers."""
        master, unpooled = self.master, self._tracker.unpooled
        if not (self._statistics or unpooled):
            return
        lead = max(self.replicas, key=lambda replica: sum(replica in micro for micro in passes))
        for replica in self.replicas if unpooled else ():
            copy_tensors(unpooled, lead.state, replica.state, lead.stream, replica.stream)
        for micro in passes:
            pool_running(master.layers, master.stream, [(r.stream, r.layers, o.moments) for r, o in micro.items()])
        barrier(self.streams)
        paths = [path for path in self._statistics if path in master.state.tensors]  # the user may set one to None
        pooled = [master.state.tensors[path] for path in paths]
        for replica in self.replicas[1:]:
            with replica.stream.scope(), torch.no_grad():
                copy_into([replica.state.tensors[path] for path in paths], pooled, master.stream, replica.stream)
