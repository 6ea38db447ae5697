"""DataParallel's flow of data: copy the module, cut the batch, run the replicas and gather their outputs."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import nn

from balanced import tree
from balanced.batch import cut
from balanced.devices import Lane, barrier, make_lanes, plain_lane
from balanced.errors import SettingError
from balanced.outputs import Joiner
from balanced.replicas.batchnorm import Norms, Noted, norm_layers, uses_batch_statistics
from balanced.replicas.buffers import copy_buffers, pool_running
from balanced.replicas.clone import clone_modules, saved_buffers
from balanced.replicas.crew import Crew, Seat
from balanced.replicas.joint import Joint
from balanced.split import spans
from balanced.transfer import spread


class Fanout:
    def __init__(self, devices: Sequence[torch.device], batchnorm: str, dim: int = 0, quorum: int = 2) -> None:
        """`quorum` replicas are needed for a BatchNorm meeting. A probe has one, and must see what a meeting costs."""
        self._quorum = quorum
        self.lanes = make_lanes(devices, own_streams=False)
        self.crew = Crew(devices)
        self._batchnorm, self._dim = batchnorm, dim
        self._nodes = count()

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
        home, modules = lanes[0], list(module.modules())
        active = {lane: share for lane, share in zip(lanes, shares, strict=True) if share}
        pooling = uses_batch_statistics(norm_layers(modules, self._batchnorm))
        meet = pooling and self._batchnorm == "sync" and len(active) >= self._quorum
        joint = Joint(self._nodes)

        barrier(lanes)
        # Layers stay taken over until backward, for checkpointing, so then even device 0 runs a clone.
        replicas = _replicate(modules, home, list(active), clone_home=pooling)
        shards = {}
        for lane, rows in zip(lanes, spans(shares), strict=True):
            if lane in active:
                with lane.scope():
                    shards[lane] = tree.map_tensors(lane.load, cut(batch, rows, sum(shares), self._dim))

        def job(seat: Seat) -> tuple[Any, Noted]:
            own = replicas[seat.lane]
            norms = Norms(norm_layers(own) if pooling else [], joint.at(seat) if meet else None, shares)
            norms.install()
            return function(own[0], shards.pop(seat.lane)), norms.noted()

        lead = next(iter(active))
        before = [dict(vars(clone)) for clone in replicas[lead]]
        outputs, noted = zip(*self.crew.run(job, active, meet=meet), strict=True)
        barrier(lanes)
        if replicas[lead] is not modules:
            _keep_changes(replicas[lead], before, modules, lead, home)
        seen = [(lane, norm_layers(replicas[lane]), each) for lane, each in zip(active, noted, strict=True)]
        pool_running(norm_layers(modules), home, seen)

        device = output_device or home.device
        target = next((lane for lane in lanes if lane.device == device), None) or plain_lane(-1, device)
        joined = Joiner(list(active), list(active.values()), target, self._dim).join(outputs, output_dim)
        barrier(lanes)
        return joined


def _replicate(
    modules: list[nn.Module], home: Lane, lanes: list[Lane], clone_home: bool
) -> dict[Lane, list[nn.Module]]:
    tensors = [*modules[0].parameters(), *modules[0].buffers()]
    if where := next((t.device for t in tensors if t.device != home.device), None):
        raise SettingError(
            f"The module must be on the first of device_ids, {home.device}, but has a tensor on {where}: "
            f"call .to('{home.device}') on it."
        )
    away = [lane for lane in lanes if lane is not home]
    replicas = {}
    for lane, new in zip(away, spread(tensors, home, away), strict=True):
        with lane.scope():
            replicas[lane] = clone_modules(modules, tensors, new, home.device, lane.device)
    if home in lanes:
        replicas[home] = clone_modules(modules, tensors, tensors, home.device, home.device) if clone_home else modules
    return replicas


def _keep_changes(
    clones: list[nn.Module], before: list[dict[str, Any]], modules: list[nn.Module], lead: Lane, home: Lane
) -> None:
    """What the forward pass did to the first replica's buffers and attributes, it did to the module."""
    copy_buffers(saved_buffers(clones), clones, modules, lead, home)
    for clone, old, module in zip(clones, before, modules, strict=True):
        if isinstance(module, nn.RNNBase | torch.jit.ScriptModule):  # they only cache their own weights
            continue
        for name, value in vars(clone).items():
            if name != "forward" and (name not in old or value is not old[name]):
                vars(module)[name] = tree.map_tensors(lambda t: t.to(home.device), value)
