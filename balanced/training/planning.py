"""Planning a run's layout from its own model and data."""

import gc
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from balanced.base_strategy import Setup
from balanced.memory.budget import FROM_FREE_MEMORY
from balanced.planning.measure import Measurements
from balanced.planning.plan import Planner
from balanced.planning.profiler import MemoryProfiler, Workload, profiling
from balanced.replication.sync_batchnorm.layers import DEVICE0
from balanced.training.build import Parts
from balanced.training.callbacks.weight_average import average_bytes
from balanced.training.chunking import chunked_task, planned_task
from balanced.training.layout import Layout
from balanced.training.loading.batches import BatchSource
from balanced.training.loading.source import Source
from balanced.utils import pytree, torch_internals
from balanced.utils.heartbeat import heartbeat
from balanced.utils.seeding import untouched_randomness

log = logging.getLogger("balanced")
Batches = tuple[Callable[[int], Any], Callable[[int], Any]]
_SCAN_S = 2.0
_STREAM_SAMPLES, _STREAM_BYTES = 1024, 2**28  # the search in a stream ends at whichever comes first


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


def make_planner(parts: Parts, layout: Layout, setup: Setup) -> Planner:
    """The planner of a run. It measures the task as configured, without `make_setup`'s other wrappers."""
    batchnorm = setup.batchnorm if len(layout.devices) > 1 else DEVICE0
    setup = replace(setup, loss_fn=planned_task(parts, layout), batchnorm=batchnorm)
    averaged = (
        average_bytes(parts.model, layout.capabilities, len(layout.devices)) if parts.config.trainer.ema else None
    )
    return Planner(layout.strategy, setup, layout.limits, limit_setting(parts), layout.virtual, averaged)


def longest_batches(parts: Parts) -> Batches:
    """What makes a batch of the longest samples, for training and for evaluation."""
    return _longest_batches(parts.train_batches), _longest_batches(parts.val_batches)


def measure_run(batches: Batches, layout: Layout, planner: Planner, everything: bool = False) -> Measurements:
    """What `batches` cost. With `everything`, in DataParallel's flow too, and with recomputation in any case."""

    def enough(found: Measurements) -> bool:
        cost_model = planner.cost_model(found)
        plan = cost_model.find(layout.splitter, layout.batch_size, layout.auto)
        return plan is not None and not plan.eager and cost_model.settles(plan, layout.splitter)

    options: dict[str, Any] = {"gathered": True} if everything else {"enough": enough}
    found = planner.measure(layout.batch_size, *batches, allocator=layout.on_gpus, **options)
    torch_internals.clear_blas_workspaces()  # the profiler's would otherwise count as device 0's
    return found


def _longest_batches(batches: BatchSource) -> Callable[[int], Any]:
    indices = longest(source := batches.first(_STREAM_SAMPLES, _STREAM_BYTES))
    if source is not batches.source:
        log.info("%s is a stream: the plan is for the longest of its first %d samples.", source.name, len(source))
    return lambda rows: source.batch((indices * rows)[:rows])


def limit_setting(parts: Parts) -> str:
    """Where the budgets come from, as an error message names it."""
    limit = parts.config.parallel.memory_limit
    text = f"[{','.join(map(str, limit))}]" if isinstance(limit, list) else limit
    return FROM_FREE_MEMORY if limit is None else f"parallel.memory_limit={text}"


def planned(parts: Parts, layout: Layout, setup: Setup) -> Layout:
    """`layout` with the split, the micro-batches and the optimizer state's place that its budgets allow.

    The setup's recomputation is switched on where they need it.
    """
    planner = make_planner(parts, layout, setup)
    found = measure_run(longest_batches(parts), layout, planner)
    plan, splitter = planner.choose(found, layout.splitter, layout.batch_size, layout.auto, "trainer.accumulate")
    layout = replace(layout, splitter=splitter, auto=False, eager=plan.eager)
    return replace(layout, state_split=plan.state_split, predicted=list(plan.peaks))


def one_device_speed(parts: Parts, layout: Layout) -> float | None:
    """Samples per second of forward and backward on device 0 alone. None if a micro-batch cannot run there."""
    device, rows, speed = layout.devices[0], -(-layout.batch_size // layout.splitter.accumulate), None
    try:
        with profiling(parts.model, device):
            batch = parts.train.batch([row % len(parts.train) for row in range(rows)])
            task = chunked_task(parts, layout)
            workload = Workload(parts.model, task, parts.make_optimizer, lambda _: batch, batchnorm=DEVICE0)
            workload = replace(workload, precision=parts.config.trainer.precision)
            speed = rows / MemoryProfiler(workload, device, False).seconds(rows)
    except Exception:  # cuBLAS, cuDNN and the host each report a lack of memory in their own way
        log.debug("Device 0 cannot run a micro-batch alone, so its speed is not compared.", exc_info=True)
    heartbeat.beat(None)
    gc.collect()
    torch.cuda.empty_cache()
    return speed
