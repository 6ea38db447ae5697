"""DataParallel's flow of data: copy the module, cut the batch, run the replicas and gather their outputs."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from balanced.comm.collectives import spread
from balanced.core.batch import cut
from balanced.core.devices import Lane, barrier, make_lanes, plain_lane
from balanced.core.split import spans
from balanced.data_parallel.gather_outputs import Joiner
from balanced.data_parallel.returned_losses import ReturnedLosses
from balanced.replication.module_state import ModuleState, adds_code
from balanced.replication.parallel_apply import Crew, Seat
from balanced.replication.per_share import plain
from balanced.replication.replicate import Cloner, Move
from balanced.replication.sync_batchnorm.joint import Joint
from balanced.replication.sync_batchnorm.layers import Norms, Noted, norm_layers, uses_batch_statistics
from balanced.replication.sync_batchnorm.running_stats import pool_running
from balanced.replication.writes.checksum import Checksum
from balanced.replication.writes.reconcile import copy_tensors, follow, mover
from balanced.replication.writes.tracker import Watch, WriteTracker
from balanced.utils import pytree
from balanced.utils.errors import DeviceError


class Fanout:
    def __init__(self, devices: Sequence[torch.device], batchnorm: str, dim: int = 0, quorum: int = 2) -> None:
        """`quorum` replicas are needed for a BatchNorm meeting. A probe has one, and must see what a meeting costs."""
        self._quorum = quorum
        self.lanes = make_lanes(devices, own_streams=False)
        self.crew = Crew(devices)
        self._batchnorm, self._dim = batchnorm, dim
        self._nodes = count()
        self._master: ModuleState | None = None
        self._cloners: list[Cloner] = []
        self._tracker, self._losses = WriteTracker(), ReturnedLosses()

    def _state_of(self, module: nn.Module) -> ModuleState:
        old = self._master
        if old is not None and old.modules[0] is module and old.unchanged():
            return old
        state = self._master = ModuleState(module)
        self._cloners = [Cloner(state, for_one_call=True) for _ in self.lanes]
        if old is None or old.modules[0] is not module or adds_code(old.changes()):
            self._tracker.track(state, self._batchnorm)
        return state

    def _lanes_now(self) -> list[Lane]:
        devices = [lane.device for lane in self.lanes]
        return [x if x.device in devices[: x.index] else plain_lane(x.index, x.device) for x in self.lanes]

    def __call__(
        self,
        function: Callable[[nn.Module, Any], Any],
        module: nn.Module,
        batch: Any,
        shares: Sequence[int],
        output_device: torch.device | None = None,
        output_dim: Any = None,
    ) -> Any:
        lanes = self._lanes_now()
        home, master = lanes[0], self._state_of(module)
        modules = master.modules
        active = {lane: share for lane, share in zip(lanes, shares, strict=True) if share}
        pooling = uses_batch_statistics(norm_layers(modules, self._batchnorm))
        meet = pooling and self._batchnorm == "sync" and len(active) >= self._quorum
        joint = Joint(self._nodes)

        barrier(lanes)
        # Checkpointing may run a replica again during backward. So device 0 runs a clone too if its layers stay taken
        # over until then, or if the module is to get another replica's attributes.
        clone_home = pooling or max(active, key=active.__getitem__) is not home
        replicas = _replicate(master, home, list(active), clone_home, self._cloners)
        watches = [Watch(replicas[lane], lane, share) for lane, share in active.items()]
        audited = self._tracker.begin_step((torch.is_grad_enabled(), master.modes()))
        before = Watch(master, home, 0).checksums() if audited else None
        shards = {}
        for lane, rows in zip(lanes, spans(shares), strict=True):
            if lane in active:
                with lane.scope():
                    shards[lane] = pytree.map_tensors(lane.load, cut(batch, rows, sum(shares), self._dim))

        def job(seat: Seat) -> tuple[Any, Noted]:
            own = replicas[seat.lane].modules
            norms = Norms(norm_layers(own) if pooling else [], joint.at(seat) if meet else None, shares)
            norms.install()
            return function(own[0], shards.pop(seat.lane)), norms.noted()

        outputs, noted = zip(*self.crew.run(job, active, meet=meet), strict=True)
        joint.running.clear()
        barrier(lanes)
        self._keep_writes(watches, Watch(master, home, 0), before)
        seen = [(w.lane, norm_layers(w.state.modules), each) for w, each in zip(watches, noted, strict=True)]
        pool_running(norm_layers(modules), home, seen)

        if isinstance(batch, dict):
            self._losses.watch(module, batch.get("kwargs", {}), list(active.values()), outputs[0])
        device = output_device or home.device
        target = next((lane for lane in lanes if lane.device == device), None) or plain_lane(-1, device)
        joined = Joiner(list(active), list(active.values()), target, self._dim, batch).join(outputs, output_dim)
        barrier(lanes)
        self._tracker.warn()
        return joined

    def _keep_writes(self, watches: list[Watch], master: Watch, before: dict[str, Checksum] | None) -> None:
        """What the forward pass did to the replicas, it did to the module."""
        tracker, first = self._tracker, watches[0]
        others = [] if first.state is master.state else [master]
        if others and tracker.unpooled:
            copy_tensors(tracker.unpooled, first.state, master.state, first.lane, master.lane)
        if sum(watch.look() for watch in watches) or before is not None:
            writes = tracker.compare([*watches, *others], before)
            follow(writes, watches[writes.lead], others, tracker.named, _keeping_gradients)


def _keeping_gradients(start: Lane, end: Lane) -> Move:
    """The caller may add an attribute that forward left, such as a penalty on the weights, to the loss."""

    def move(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return mover(start, end)(tensor)
        return plain(tensor).to(end.device if tensor.device == start.device else tensor.device)

    return move


def _replicate(
    master: ModuleState, home: Lane, lanes: list[Lane], clone_home: bool, cloners: list[Cloner]
) -> dict[Lane, ModuleState]:
    tensors = [*master.modules[0].parameters(), *master.modules[0].buffers()]
    if where := next((t.device for t in tensors if t.device != home.device), None):
        raise DeviceError(
            f"The module must be on the first of device_ids, {home.device}, but has a tensor on {where}: "
            f"call .to('{home.device}') on it."
        )
    away = [lane for lane in lanes if lane is not home]
    replicas = {}
    for lane, new in zip(away, spread(tensors, home, away), strict=True):
        with lane.scope():
            replicas[lane] = cloners[lane.index](tensors, new, home.device, lane.device)
    if home in lanes:
        own = list(master.tensors.values())
        replicas[home] = cloners[0](own, own, home.device, home.device) if clone_home else master
    return replicas
