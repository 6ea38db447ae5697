"""Planning for `BalancedStep`, which sees no data before its first batch."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from balanced.comm.world import World
from balanced.core.batch import cut
from balanced.core.devices import is_virtual
from balanced.core.split import Splitter
from balanced.engine.engine import Engine
from balanced.memory.budget import FROM_FREE_MEMORY, budgets
from balanced.memory.solver import Plan
from balanced.planning.cost_model import CostModel
from balanced.planning.measure import Measurements, measure_devices
from balanced.planning.profiler import Workload
from balanced.replication.sync_batchnorm.layers import syncs_batchnorm, uses_batch_statistics
from balanced.utils import pytree
from balanced.utils.units import format_bytes

log = logging.getLogger("balanced")


class Planning:
    """Plans on the first batch, and again for more rows, longer ones or more trained weights: for the most so far."""

    def __init__(self, engine: Engine, workload: Workload, limits: Sequence[int] | None, auto: bool, dim: int) -> None:
        self._engine, self._splitter, self._limits, self._auto = engine, engine.recovery.training, limits, auto
        self._workload, self._dim = workload, dim
        # The user's function may know the weights by identity. But measuring steps an optimizer inside another.
        if not engine.optimizer.nested:
            make = workload.make_optimizer
            self._workload = replace(workload, make_optimizer=lambda _: make(list(engine.module.parameters())))
        self._rows, self._length, self._trained = 0, 0, set[int]()
        self._longest: Measurements | None = None
        engine.optimizer.awaits_plan = True

    def _trained_now(self) -> set[int]:
        return {id(p) for group in self._engine.optimizer.param_groups for p in group["params"] if p.requires_grad}

    def covers(self, batch: Any, size: int) -> bool:
        if not self._trained_now() <= self._trained:
            return False
        if size == 1 < self._rows:  # it cannot be cut further, and would not show what a row costs
            return True
        return size <= self._rows and _row_length(batch, size, self._dim) <= self._length

    def plan(self, batch: Any, size: int) -> None:
        engine, trained = self._engine, self._trained_now()
        engine.refresh()
        devices, length = [stream.device for stream in engine.streams], _row_length(batch, size, self._dim)
        batch_size = max(size, self._rows, sum(self._splitter.split or ()))
        if (found := self._longest) is None or length >= self._length or not trained <= self._trained:
            workload = replace(
                self._workload,
                training=lambda rows: cut(batch, slice(0, rows), size, self._dim),
                batch=batch_size,
                most_rows=size,
            )
            found = measure_devices(workload, devices, World(), allocator=True, gathered=False)
        else:
            length = self._length
        cost_model = CostModel(
            "balanced",
            found.costs,
            budgets(found.free, self._limits, "memory_limit"),
            found.speeds,
            is_virtual(devices),
            syncs_batchnorm(engine.module, self._workload.batchnorm, len(devices)),
            bool(engine.replica_set.graphs),
            not engine.optimizer.whole,
        )
        limits = ", ".join(map(format_bytes, self._limits or ()))
        setting = f"memory_limit=[{limits}]" if limits else FROM_FREE_MEMORY
        recovery = engine.recovery
        least = replace(self._splitter, accumulate=recovery.training.accumulate, fitted=recovery.training.fitted)
        plan = cost_model.choose(least, batch_size, self._auto, setting)
        log.info(
            "Planned the split %s: predicted peaks %s.", list(plan.split), ", ".join(map(format_bytes, plan.peaks))
        )
        normalises = uses_batch_statistics(engine.replica_set.master.layers)
        recovery.training = follow(plan, least, self._auto, normalises)
        recovery.evaluation = replace(
            recovery.training, accumulate=max(plan.accumulate, recovery.evaluation.accumulate)
        )
        engine.optimizer.awaits_plan = False
        engine.place(plan.state if any(plan.state) else [1] * len(devices))
        self._length, self._trained = length, self._trained | trained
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
    fitted = sum(plan.split) if plan.accumulate > asked.accumulate or asked.fitted else 0
    return replace(plan.splitter if auto else asked, accumulate=plan.accumulate, fitted=fitted)


def _row_length(batch: Any, size: int, dim: int) -> int:
    return sum(tensor.numel() for tensor in pytree.tensors(cut(batch, slice(0, 1), size, dim)))
