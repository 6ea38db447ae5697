"""Profiling a device list: once for each kind of hardware, so that identical cards get identical figures."""

import gc
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from balanced.comm.world import World
from balanced.core.devices import hardware_name
from balanced.memory.budget import available, free_and_cap
from balanced.memory.oom_retry import cannot_fit
from balanced.planning.cost_model import Speed
from balanced.planning.profiler import Costs, MemoryProfiler, Workload, profiling
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat

MakeProfiler = Callable[[Workload, torch.device, bool, int], MemoryProfiler]


@dataclass(frozen=True)
class Measurements:
    """Each device's costs, free bytes and speed."""

    costs: list[Costs]
    free: list[int]  # if the devices are in one process
    free_for_ranks: list[int]  # with a process each, and so a cap each
    speeds: list[Speed] | None  # measured only where the hardware differs
    recomputing: list[Costs] | None = None  # where that is a choice, and may be needed


class ProfileTooLargeError(RunError):
    """Not even the profiler's passes fit a device. All ranks raise it."""


def _profile(
    profiler: MakeProfiler, workload: Workload, device: torch.device, allocator: bool, gathered_share: int, timed: bool
) -> tuple[Costs, Speed] | None:
    """One device's costs and speed. None if not even two rows fit."""

    def measure(rows: int) -> tuple[Costs, Speed]:
        costs = (made := profiler(workload, device, allocator, rows)).costs(gathered_share)
        most = costs.once.rows_within(available(device) / 2 - costs.weights, workload.batch)
        return costs, Speed(*made.speed(most)) if timed else Speed(0, 0)

    with profiling(workload.module, device):
        for rows in 4, 2:
            with suppress(torch.OutOfMemoryError):
                return measure(rows)
            gc.collect()
    return None


def measure_devices(
    workload: Workload,
    own: Sequence[torch.device],
    world: World,
    allocator: bool,
    gathered: bool,
    profiler: MakeProfiler = MemoryProfiler,
) -> Measurements:
    """Profile this process's `own` devices, and exchange the results. Every rank must call it.

    With `allocator`, a GPU's scratch memory is measured too, and with `gathered`, DataParallel's flow.
    """
    facts = [(hardware_name(d), (socket.gethostname(), str(d)), free_and_cap(d)) for d in own]
    ranks = world.gather(facts)
    kinds, places, sizes = zip(*(fact for rank in ranks for fact in rank), strict=True)
    free = list(map(min, sizes))
    offset = sum(len(rank) for rank in ranks[: world.rank])
    most_free = {kind: max((i for i, k in enumerate(kinds) if k == kind), key=free.__getitem__) for kind in kinds}
    mine, share = {}, -(-workload.batch // len(kinds)) if gathered else 0
    for kind, index in most_free.items():
        if 0 <= index - offset < len(own):
            mine[kind] = _profile(profiler, workload, own[index - offset], allocator, share, timed=len(most_free) > 1)
    heartbeat.beat(None)
    gc.collect()
    torch.cuda.empty_cache()
    results = {kind: result for rank in world.gather(mine) for kind, result in rank.items()}
    found = {kind: result for kind, result in results.items() if result}
    if len(found) < len(results):
        failed = [own[most_free[kind] - offset] for kind in mine.keys() - found.keys()]
        raise ProfileTooLargeError(
            cannot_fit(failed, "in planning, with two samples", workload.recomputation is not None)
            + " One at a time may still fit: fix the split and give no memory limit, and nothing is planned."
        )
    left = {place: min(size for p, (size, _) in zip(places, sizes, strict=True) if p == place) for place in set(places)}
    shared = [(left[place], cap, places.count(place)) for place, (_, cap) in zip(places, sizes, strict=True)]
    return Measurements(
        [found[kind][0] for kind in kinds],
        [min(size, cap) // count for size, cap, count in shared],
        [min(size // count, cap) for size, cap, count in shared],
        [found[kind][1] for kind in kinds] if len(most_free) > 1 else None,
    )
