"""The replicas of one module: keeping them like the master, and running a batch on them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from balanced import private, tree
from balanced.batch import cut
from balanced.devices import Lane, barrier
from balanced.errors import SettingError
from balanced.replicas.batchnorm import Noted, uses_batch_statistics
from balanced.replicas.buffers import copy_buffers, pool_running
from balanced.replicas.clone import evaluating, saved_buffers
from balanced.replicas.crew import Crew, Seat
from balanced.replicas.whole_batch import meeting_both_ways
from balanced.split import Splitter
from balanced.step.graphs import Graphs
from balanced.step.replica import Outcome, Replica
from balanced.step.snapshot import Snapshot
from balanced.sums import LossFn, Sums, total
from balanced.transfer import fetch, merge
from balanced.update import Update

_GRAPH_TOLERANCE = {"fp64": 1e-8, "fp32": 1e-3, "bf16": 2e-2, "fp16": 1e-2}
Passes = list[dict[Replica, Outcome]]  # for each micro-batch


class Team:
    def __init__(
        self,
        module: nn.Module,
        loss_fn: LossFn,
        lanes: Sequence[Lane],
        update: Update,
        batchnorm: str,
        graphs: bool,
        dim: int,
    ) -> None:
        self.lanes, self.crew = lanes, Crew([lane.device for lane in lanes])
        self._module, self._loss_fn, self._update = module, loss_fn, update
        self._batchnorm, self._use_graphs, self._dim = batchnorm, graphs, dim
        self.graphs: dict[Lane, Graphs] = {}
        self._build()

    def _build(self) -> None:
        self.drop_graphs(renew=False)
        self.replicas: list[Replica] = []
        barrier(self.lanes)
        for lane in self.lanes:
            self.replicas.append(
                Replica(lane, self.lanes[0], self._module, self._loss_fn, self._update, self._batchnorm)
            )
        barrier(self.lanes)
        self.master = self.replicas[0]
        self.drop_graphs()
        self.note_state()

    def drop_graphs(self, renew: bool = True) -> None:
        while self.graphs:
            self.graphs.popitem()[1].close()
        if renew and self._use_graphs:
            tolerance = _GRAPH_TOLERANCE[self._update.precision]
            self.graphs = {r.lane: Graphs(r, tolerance) for r in self.replicas if r.lane.device.type == "cuda"}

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
            self.drop_graphs()
            barrier(self.lanes)
            for replica in self.replicas[1:]:
                replica.mirror(self.master.modules)
            force = True
        if force or not now.same_values(self._noted):
            self._copy_master()
        modes = self.master.modes()
        for replica in self.replicas[1:]:
            if replica.modes() != modes:
                for module, mode in zip(replica.modules, modes, strict=True):
                    module.training = mode
        return False

    @torch.no_grad()
    def _copy_master(self) -> None:
        master = self.master
        places = [(i, name) for i, module in enumerate(master.modules) for name in private.own_buffers(module).keys()]  # noqa: SIM118
        barrier(self.lanes)
        for replica in self.replicas[1:]:
            with replica.lane.scope():
                merge(private.copy_all, replica.weights, master.weights, master.lane, replica.lane)
            copy_buffers(places, master.modules, replica.modules, master.lane, replica.lane)
        barrier(self.lanes)

    def _run(self, batch: Any, size: int, splitter: Splitter, training: bool) -> Passes:
        passes: Passes = []
        started: set[Lane] = set()
        modes = self.master.modes()
        whole_batch = self._batchnorm == "sync" and uses_batch_statistics(self.master.layers)
        if self.graphs and whole_batch and len(self.lanes) > 1:
            raise SettingError(
                "graphs=true cannot be combined with batchnorm=sync, under which the replicas meet in every "
                "BatchNorm layer: use batchnorm=local, or graphs=false."
            )
        for rows in splitter.rows(size):
            shares = [span.stop - span.start for span in rows]
            active = {lane: share for lane, share in zip(self.lanes, shares, strict=True) if share}
            meet = whole_batch and len(active) > 1

            def job(seat: Seat, rows: list[slice] = rows, shares: list[int] = shares, meet: bool = meet) -> Outcome:
                lane = seat.lane
                replica, graphs = self.replicas[lane.index], self.graphs.get(lane)
                shard = cut(batch, rows[lane.index], size, self._dim)
                if first := training and lane not in started:
                    started.add(lane)
                    replica.follow_scale()
                    if graphs is None:
                        replica.drop_grads()
                if graphs is not None:
                    if training:
                        return graphs.train(shard, shares, seat.dice, modes, first)
                    return graphs.eagerly(lambda loaded: replica.evaluate(loaded, None, shares), shard)
                run = replica.train if training else replica.evaluate
                return run(
                    tree.map_tensors(lane.load, shard), meeting_both_ways(seat.exchange) if meet else None, shares
                )

            outcomes = self.crew.run(job, active, meet=meet, inline=bool(self.graphs))
            passes.append({self.replicas[lane.index]: outcome for lane, outcome in zip(active, outcomes, strict=True)})
        return passes

    def train(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        return self._run(batch, size, splitter, training=True)

    def evaluate(self, batch: Any, size: int, splitter: Splitter) -> Passes:
        with self._evaluating():
            return self._run(batch, size, splitter, training=False)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            for replica in self.replicas:
                stack.enter_context(evaluating(replica.modules))
            yield

    def release_grads(self) -> None:
        for replica in self.replicas:
            if replica.lane not in self.graphs:
                replica.drop_grads()

    def add_up(self, passes: Passes) -> Sums:
        """The sums of all passes, on device 0. Call it between barriers."""
        outcomes = [(replica.lane, sums) for micro in passes for replica, (sums, _) in micro.items()]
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
        copy_buffers(places, lead.modules, master.modules, lead.lane, master.lane)
        for micro in passes:
            seen: list[tuple[Lane, Any, Noted]] = [(r.lane, r.layers, noted) for r, (_, noted) in micro.items()]
            pool_running(master.layers, master.lane, seen)
        barrier(self.lanes)
        for replica in self.replicas[1:]:
            copy_buffers(places, master.modules, replica.modules, master.lane, replica.lane)
