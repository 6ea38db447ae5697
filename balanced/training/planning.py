"""Planning a run's layout from its own model and data."""

import gc
import logging
import math
import time
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from balanced.comm.world import World
from balanced.memory.budget import FROM_FREE_MEMORY, budgets
from balanced.planning.cost_model import CostModel
from balanced.planning.measure import Measurements, measure_devices
from balanced.planning.plan import follow
from balanced.planning.profiler import MemoryProfiler, Workload, probing
from balanced.replication.sync_batchnorm.layers import DEVICE0, normalises
from balanced.strategies.base import Setup
from balanced.training.build import Parts
from balanced.training.layout import Layout
from balanced.training.loading.source import Source
from balanced.utils import pytree, torch_internals
from balanced.utils.heartbeat import heartbeat
from balanced.utils.seeding import untouched_randomness
from balanced.utils.units import format_bytes

log = logging.getLogger("balanced")
_SCAN_S = 2.0


def _sizes(sample: Any) -> tuple[int, ...]:
    """A size for each field. A list may be tokens, so it counts as one."""
    fields = [] if isinstance(sample, list) else pytree.children(sample).values()
    return tuple(map(_size, fields or [sample]))


def _size(field: Any) -> int:
    return sum(
        x.numel() if isinstance(x, Tensor) else len(x) if isinstance(x, str | bytes) else getattr(x, "size", 1)
        for x in pytree.leaves(field)
    )


def longest(source: Source) -> list[int]:
    """The indices of the two samples that make the largest batch: padding takes each field's longest.

    The search ends early if its first seconds show only one size.
    """
    count, start, told = len(source), time.monotonic(), False
    # It strides through the whole set, so that data sorted by length does not look uniform at first.
    stride = next(n for n in range(int(0.618 * count) + 1, 2 * count + 1) if math.gcd(n, count) == 1)
    seen: dict[tuple[int, ...], int] = {}
    with untouched_randomness(torch.device("cpu")):
        for turn in range(count):
            index = turn * stride % count
            seen.setdefault(_sizes(source.samples([index])[0]), index)
            heartbeat.beat("planning")
            if not told and (spent := time.monotonic() - start) > _SCAN_S:
                if len(seen) == 1:
                    break
                told, left = True, spent * (count / (turn + 1) - 1)
                log.info("Reading all %s samples to plan for the longest: about %.0f s more.", f"{count:,}", left)
    largest = max(seen, key=sum)
    partner = max([largest, *seen], key=lambda sizes: sum(map(max, sizes, largest)))
    return [seen[largest], seen[partner]]


def workload_of(parts: Parts) -> Workload:
    config, train, val = parts.config, longest(parts.train), longest(parts.val)
    return Workload(
        parts.model,
        parts.task,
        parts.make_optimizer,
        lambda rows: parts.train.batch((train * rows)[:rows]),
        lambda rows: parts.val.batch((val * rows)[:rows]),
        config.trainer.batch_size,
        config.trainer.precision,
        config.parallel.batchnorm,
    )


def measure_run(parts: Parts, layout: Layout, world: World, gathered: bool) -> Measurements:
    workload = workload_of(parts)
    if len(layout.devices) == 1 or layout.strategy == "dp":
        workload = replace(workload, batchnorm=DEVICE0)
    found = measure_devices(workload, layout.own_devices(world), world, layout.on_gpus, gathered)
    torch_internals.clear_blas_workspaces()  # the probe's would otherwise count as device 0's
    return found


def cost_model_of(layout: Layout, setup: Setup, found: Measurements) -> CostModel:
    return CostModel(
        layout.strategy,
        found.costs,
        budgets(found.free, layout.limits, "parallel.memory_limit"),
        found.speeds,
        layout.virtual,
        setup.syncs_batchnorm,
        setup.graphs,
        setup.shard_optimizer,
    )


def limit_setting(parts: Parts) -> str:
    limit = parts.config.parallel.memory_limit
    text = f"[{','.join(map(str, limit))}]" if isinstance(limit, list) else limit
    return FROM_FREE_MEMORY if limit is None else f"parallel.memory_limit={text}"


def planned(parts: Parts, layout: Layout, setup: Setup) -> Layout:
    """`layout` with the split, the micro-batches and the optimizer state's place that its budgets allow."""
    start = time.monotonic()
    found = measure_run(parts, layout, setup.world, gathered=layout.strategy in ("dp", "balanced_gather"))
    cost_model = cost_model_of(layout, setup, found)
    plan = cost_model.choose(layout.splitter, layout.batch_size, layout.auto, limit_setting(parts))
    log.info(
        "Planned in %.1f s: predicted peaks %s, within budgets of %s.",
        time.monotonic() - start,
        ", ".join(map(format_bytes, plan.peaks)),
        ", ".join(map(format_bytes, cost_model.budgets)),
    )
    splitter = follow(plan, layout.splitter, layout.auto, normalises(parts.model), "trainer.accumulate")
    state_split = list(plan.state) if any(plan.state) else None
    return replace(layout, splitter=splitter, auto=False, state_split=state_split, predicted=list(plan.peaks))


def one_device_speed(parts: Parts, layout: Layout) -> float | None:
    """Samples per second of forward and backward on device 0 alone. None if a micro-batch cannot run there."""
    device, rows, speed = layout.devices[0], -(-layout.batch_size // layout.splitter.accumulate), None
    try:
        with probing(parts.model, device):
            batch = parts.train.batch([row % len(parts.train) for row in range(rows)])
            workload = Workload(parts.model, parts.task, parts.make_optimizer, lambda _: batch, batchnorm=DEVICE0)
            workload = replace(workload, precision=parts.config.trainer.precision)
            speed = rows / MemoryProfiler(workload, device, False).seconds(rows)
    except Exception:  # cuBLAS, cuDNN and the host each report a lack of memory in their own way
        log.debug("Device 0 cannot run a micro-batch alone, so its speed is not compared.", exc_info=True)
    heartbeat.beat(None)
    gc.collect()
    torch.cuda.empty_cache()
    return speed
