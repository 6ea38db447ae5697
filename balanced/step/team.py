"""The replicas of one module: keeping them like the master, and pooling what their passes gave."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from balanced import private
from balanced.devices import Lane, barrier
from balanced.replicas.batchnorm import Noted
from balanced.replicas.buffers import copy_buffers, pool_running
from balanced.replicas.clone import saved_buffers
from balanced.step.bands import make_bands
from balanced.step.graphs import Graphs
from balanced.step.replica import Outcome, Replica
from balanced.step.snapshot import Snapshot
from balanced.sums import LossFn, Sums, total
from balanced.transfer import copy_into, fetch
from balanced.update import Update

_CAPTURES_ON = "cuda"
_GRAPH_TOLERANCE = {"fp64": 1e-8, "fp32": 1e-3, "bf16": 2e-2, "fp16": 1e-2}
Passes = list[dict[Replica, Outcome]]  # for each micro-batch


class Team:
    def __init__(
        self, module: nn.Module, loss_fn: LossFn, lanes: Sequence[Lane], update: Update, batchnorm: str, graphs: bool
    ) -> None:
        self.lanes, self.batchnorm = lanes, batchnorm
        self._module, self._loss_fn, self._update = module, loss_fn, update
        self._use_graphs = graphs
        self.graphs: dict[Lane, Graphs] = {}
        self._build()

    def _build(self) -> None:
        self.drop_graphs(renew=False)
        self.replicas: list[Replica] = []
        barrier(self.lanes)
        for lane in self.lanes:
            self.replicas.append(
                Replica(lane, self.lanes[0], self._module, self._loss_fn, self._update, self.batchnorm)
            )
        barrier(self.lanes)
        self.master = self.replicas[0]
        if any(map(self.master.lane.apart_from, self.lanes)):
            bands = make_bands([w.nbytes * w.requires_grad for w in self.master.weights], len(self.lanes))
            for replica in self.replicas:
                replica.bands = bands
        self.drop_graphs()
        self.note_state()

    def drop_graphs(self, renew: bool = True) -> None:
        while self.graphs:
            self.graphs.popitem()[1].close()
        if renew and self._use_graphs:
            tolerance = _GRAPH_TOLERANCE[self._update.precision]
            able = [replica for replica in self.replicas if replica.lane.device.type == _CAPTURES_ON]
            self.graphs = {replica.lane: Graphs(replica, len(self.lanes), tolerance) for replica in able}

    def grown(self) -> set[torch.device]:
        """The GPUs whose graphs may have taken more memory since the last call."""
        devices = {lane.device for lane, graphs in self.graphs.items() if graphs.may_have_grown}
        for graphs in self.graphs.values():
            graphs.may_have_grown = False
        return devices

    def note_state(self) -> None:
        """Changes up to here were the step's own. Any later one is the user's."""
        self._noted = Snapshot(self.master.modules, self.master.weights)

    def follow_master(self, force: bool = False) -> bool:
        """Bring the replicas up to date with what the user did to the module. True if they were built anew."""
        now = Snapshot(self.master.modules, self.master.weights)
        if not now.same_structure(self._noted):
            self._build()
            return True
        if not now.same_attributes(self._noted):
            self._mirror()
            force = True
        if force or not now.same_values(self._noted):
            self._copy_master()
        modes = self.master.modes()
        for replica in self.replicas[1:]:
            if replica.modes() != modes:
                for module, mode in zip(replica.modules, modes, strict=True):
                    module.training = mode
        return False

    def realign(self) -> None:
        """Within a step: make the replicas like the master, whose pass may have given it new buffers or attributes."""
        noted = self._noted
        self.note_state()
        if not self._noted.same_attributes(noted):
            self._mirror()
        self._copy_master()

    def _mirror(self) -> None:
        self.drop_graphs()
        barrier(self.lanes)
        for replica in self.replicas[1:]:
            replica.mirror(self.master.modules)

    @torch.no_grad()
    def _copy_master(self) -> None:
        master = self.master
        places = [(i, name) for i, module in enumerate(master.modules) for name in private.own_buffers(module).keys()]  # noqa: SIM118
        barrier(self.lanes)
        for replica in self.replicas[1:]:
            with replica.lane.scope():
                copy_into(replica.weights, master.weights, master.lane, replica.lane)
            copy_buffers(places, master.modules, replica.modules, master.lane, replica.lane)
        barrier(self.lanes)

    def release_grads(self) -> None:
        for replica in self.replicas:
            if replica.lane not in self.graphs:
                replica.drop_grads()

    def add_up(self, passes: Passes) -> Sums:
        """The sums of all passes, on device 0. Call it between barriers."""
        outcomes = [(replica.lane, outcome.sums) for micro in passes for replica, outcome in micro.items()]
        home, names = self.master.lane, outcomes[0][1].names
        if any(sums.names != names for _, sums in outcomes):
            total(sums for _, sums in outcomes)  # raises, with the names
        with home.scope():
            return Sums(names, torch.stack([fetch(sums.values, lane, home) for lane, sums in outcomes]).sum(0))

    def share_buffers(self, passes: Passes) -> None:
        """Buffers follow the first replica that ran most often, except BatchNorm's, which are pooled.

        Call it between barriers.
        """
        master, lead = self.master, max(self.replicas, key=lambda replica: sum(replica in micro for micro in passes))
        if not (places := saved_buffers(lead.modules)):
            return
        if lead is not master:
            copy_buffers(places, lead.modules, master.modules, lead.lane, master.lane)
        for micro in passes:
            seen: list[tuple[Lane, Any, Noted]] = [(r.lane, r.layers, outcome.noted) for r, outcome in micro.items()]
            pool_running(master.layers, master.lane, seen)
        barrier(self.lanes)
        for replica in self.replicas[1:]:
            copy_buffers(places, master.modules, replica.modules, master.lane, replica.lane)
