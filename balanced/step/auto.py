"""Planning for `BalancedStep`, which sees no data before its first batch."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from balanced import tree
from balanced.batch import cut
from balanced.devices import is_virtual
from balanced.memory.budget import FROM_FREE_MEMORY, budgets
from balanced.memory.forecast import Forecast
from balanced.memory.planner import Plan
from balanced.memory.probe import Workload
from balanced.memory.survey import Survey, survey
from balanced.replicas.batchnorm import meets, uses_batch_statistics
from balanced.split import Splitter
from balanced.step.engine import Engine
from balanced.units import format_bytes
from balanced.world import World

log = logging.getLogger("balanced")


class Planning:
    """Plans on the first batch, and again on any with more rows or longer ones: for the most and the longest so far."""

    def __init__(
        self, workload: Workload, splitter: Splitter, limits: Sequence[int] | None, auto: bool, dim: int
    ) -> None:
        self._workload, self._splitter, self._limits, self._auto, self._dim = workload, splitter, limits, auto, dim
        self._rows, self._length = 0, 0
        self._longest: Survey | None = None

    def covers(self, batch: Any, size: int) -> bool:
        if size == 1 < self._rows:  # it cannot be cut further, and would not show what a row costs
            return True
        return size <= self._rows and _row_length(batch, size, self._dim) <= self._length

    def plan(self, engine: Engine, batch: Any, size: int) -> None:
        devices, length = [lane.device for lane in engine.lanes], _row_length(batch, size, self._dim)
        batch_size = max(size, self._rows, sum(self._splitter.split or ()))
        if (found := self._longest) is None or length >= self._length:
            workload = replace(
                self._workload,
                training=lambda rows: cut(batch, slice(0, rows), size, self._dim),
                batch=batch_size,
                most_rows=size,
            )
            found = survey(workload, devices, World(), allocator=True, gathered=False)
        else:
            length = self._length
        forecast = Forecast(
            "balanced",
            found.costs,
            budgets(found.free, self._limits, "memory_limit"),
            found.speeds,
            is_virtual(devices),
            meets(engine.module, self._workload.batchnorm, len(devices)),
            bool(engine.team.graphs),
            not engine.optimizer.whole,
        )
        limits = ", ".join(map(format_bytes, self._limits or ()))
        setting = f"memory_limit=[{limits}]" if limits else FROM_FREE_MEMORY
        least = replace(self._splitter, accumulate=engine.recovery.training.accumulate)
        plan = forecast.choose(least, batch_size, self._auto, setting)
        log.info(
            "Planned the split %s: predicted peaks %s.", list(plan.split), ", ".join(map(format_bytes, plan.peaks))
        )
        normalises = uses_batch_statistics(engine.team.master.layers)
        engine.recovery.training = engine.recovery.evaluation = follow(plan, least, self._auto, normalises)
        engine.place(plan.state if any(plan.state) else [1] * len(devices))
        self._length = length
        self._rows, self._longest = (batch_size, found) if size > 1 else (1, None)


def follow(plan: Plan, asked: Splitter, auto: bool, normalises: bool, setting: str | None = None) -> Splitter:
    """The splitter that carries out `plan`, with a warning if it has more micro-batches than `setting` asked for."""
    if plan.accumulate > asked.accumulate:
        log.warning(
            "The plan runs each batch in %d micro-batches%s.%s",
            plan.accumulate,
            f", where {setting}={asked.accumulate}" if setting else "",
            " BatchNorm sees one at a time." if normalises else "",
        )
    return plan.splitter if auto else replace(asked, accumulate=plan.accumulate)


def _row_length(batch: Any, size: int, dim: int) -> int:
    return sum(tensor.numel() for tensor in tree.tensors(cut(batch, slice(0, 1), size, dim)))
