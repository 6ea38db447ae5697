"""Profiling a device list: once for each kind of hardware, so that identical cards get identical figures."""

import gc
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from balanced.comm.world import World
from balanced.core.devices import hardware_name
from balanced.memory.budget import available
from balanced.memory.oom_retry import cannot_fit
from balanced.planning.cost_model import Speed
from balanced.planning.profiler import Costs, MemoryProfiler, Workload, profiling
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat


@dataclass(frozen=True)
class Measurements:
    """Each device's costs, free bytes and speed."""

    costs: list[Costs]
    free: list[int]
    speeds: list[Speed] | None  # measured only where the hardware differs


def _profile(
    workload: Workload, device: torch.device, allocator: bool, gathered_share: int, timed: bool
) -> tuple[Costs, Speed] | None:
    """One device's costs and speed. None if not even two rows fit."""

    def measure(rows: int) -> tuple[Costs, Speed]:
        profiler = MemoryProfiler(workload, device, allocator, rows)
        costs = profiler.costs(gathered_share)
        most = costs.once.rows_within(available(device) / 2 - costs.weights, workload.batch)
        return costs, Speed(*profiler.speed(most)) if timed else Speed(0, 0)

    with profiling(workload.module, device):
        for rows in 4, 2:
            with suppress(torch.OutOfMemoryError):
                return measure(rows)
            gc.collect()
    return None


def measure_devices(
    workload: Workload, own: Sequence[torch.device], world: World, allocator: bool, gathered: bool
) -> Measurements:
    """Profile this process's `own` devices, and exchange the results. Every rank must call it.

    With `allocator`, a GPU's scratch memory is measured too, and with `gathered`, DataParallel's flow.
    """
    facts = [(hardware_name(d), (socket.gethostname(), str(d)), available(d)) for d in own]
    ranks = world.gather(facts)
    kinds, places, free = zip(*(fact for rank in ranks for fact in rank), strict=True)
    offset = sum(len(rank) for rank in ranks[: world.rank])
    most_free = {kind: max((i for i, k in enumerate(kinds) if k == kind), key=free.__getitem__) for kind in kinds}
    mine, failed, share = {}, None, -(-workload.batch // len(kinds)) if gathered else 0
    for kind, index in most_free.items():
        if 0 <= index - offset < len(own):
            if measured := _profile(workload, own[index - offset], allocator, share, timed=len(most_free) > 1):
                mine[kind] = measured
            else:
                failed = own[index - offset]
    heartbeat.beat(None)
    gc.collect()
    torch.cuda.empty_cache()
    if failed is not None:
        raise RunError(
            cannot_fit([failed], "in planning, with two samples")
            + " One at a time may still fit: fix the split and give no memory limit, and nothing is planned."
        )
    found = {kind: result for rank in world.gather(mine) for kind, result in rank.items()}
    least = {place: min(size for p, size in zip(places, free, strict=True) if p == place) for place in set(places)}
    return Measurements(
        [found[kind][0] for kind in kinds],
        [least[place] // places.count(place) for place in places],
        [found[kind][1] for kind in kinds] if len(most_free) > 1 else None,
    )
