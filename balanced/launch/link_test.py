"""Timed, value-checked copies and all-reduce. Broken peer links hang, or deliver zeros without an error."""

import logging
import time
from collections.abc import Callable, Sequence
from itertools import permutations

import torch
import torch.distributed as dist
from torch import Tensor

from balanced.comm.world import World
from balanced.core.devices import synchronize
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat

log = logging.getLogger("balanced")
_BRIEF = 2**18  # elements
PATIENCE_S = 60
_REMEDIES = (
    "The usual cause is PCIe ACS or the IOMMU interfering with peer-to-peer transfers: turn them off in the BIOS "
    "(or boot with iommu=pt), and update the driver. Until then, use parallel=ddp with NCCL_P2P_DISABLE=1. "
    "In a container raise --shm-size; between machines set NCCL_SOCKET_IFNAME."
)


def _pattern(size: int, salt: int) -> Tensor:
    """Small whole numbers, none of them zero, so that sums are exact and a lost transfer shows."""
    return ((torch.arange(size) * 7 + salt) % 251 + 1).float()


def _timed(what: str, devices: Sequence[torch.device], move: Callable[[], Tensor], expected: Tensor) -> float:
    """Bytes per second, from the second of two tries: the first opens the link."""
    for _ in range(2):
        heartbeat.beat(what, advice=_REMEDIES, patience=PATIENCE_S)
        synchronize(devices)
        start = time.perf_counter()
        result = move()
        synchronize(devices)
        seconds = time.perf_counter() - start
        if wrong := int(((got := result.cpu()) != expected).sum()):
            zeros = " as zeros" if not got.any() else ""
            raise RunError(f"In {what}, {wrong:,} of {len(got):,} values arrived wrong{zeros}. {_REMEDIES}")
    heartbeat.beat(None)
    return expected.nbytes / seconds


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, copy=True)


def copy_speed(source: torch.device, target: torch.device, size: int) -> float:
    """Bytes per second in a copy of `size` floats. Wrong values raise a RunError."""
    expected = _pattern(size, source.index or 0)
    sent = expected.to(source)
    return _timed(f"a test copy from {source} to {target}", [source, target], lambda: _copy(sent, target), expected)


def all_reduce_speed(device: torch.device, world: World, size: int) -> float:
    """Bytes per second in an all-reduce of `size` floats. Wrong values raise a RunError."""
    base = _pattern(size, 0)
    own = (base * (world.rank % 3 + 1)).to(device)

    def reduce() -> Tensor:
        with heartbeat.wait():
            dist.all_reduce(total := own.clone())
            synchronize([device])
        return total

    return _timed("a test all-reduce", [device], reduce, base * sum(rank % 3 + 1 for rank in range(world.size)))


def check_links(devices: Sequence[torch.device], world: World) -> None:
    """Briefly test the all-reduce between ranks, or in one process the copies between `devices`."""
    if world.size > 1:
        speed = all_reduce_speed(devices[world.rank], world, _BRIEF)
        log.debug("Test all-reduce: %.2f GB/s", speed / 1e9)
        return
    for source, target in permutations(dict.fromkeys(devices), 2):
        log.debug("Test copy from %s to %s: %.2f GB/s", source, target, copy_speed(source, target, _BRIEF) / 1e9)
