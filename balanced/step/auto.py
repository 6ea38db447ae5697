"""Planning for `BalancedStep`, which sees no data before its first batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from balanced import tree
from balanced.batch import cut
from balanced.devices import is_virtual
from balanced.memory.budget import budgets
from balanced.memory.forecast import Forecast
from balanced.memory.probe import Workload
from balanced.memory.survey import survey
from balanced.replicas.batchnorm import meets
from balanced.split import Splitter
from balanced.step.engine import Engine
from balanced.world import World


class Planning:
    """Plans on the first batch, and again on any with more rows or longer ones."""

    def __init__(
        self, workload: Workload, splitter: Splitter, limits: Sequence[int] | None, auto: bool, dim: int
    ) -> None:
        self._workload, self._splitter, self._limits, self._auto, self._dim = workload, splitter, limits, auto, dim
        self._rows, self._length = 0, 0.0

    def covers(self, batch: Any, size: int) -> bool:
        return size <= self._rows and _row_length(batch, size, self._dim) <= self._length

    def plan(self, engine: Engine, batch: Any, size: int) -> None:
        def rows(count: int) -> Any:
            return cut(batch, slice(0, count), size, self._dim)

        devices, batch_size = (
            [lane.device for lane in engine.lanes],
            max(size, self._rows, sum(self._splitter.split or ())),
        )
        workload = replace(self._workload, training=rows, evaluation=rows, batch=batch_size, most_rows=size)
        found = survey(workload, devices, World(), allocator=True, gathered=False)
        forecast = Forecast(
            "balanced",
            found.costs,
            budgets(found.free, self._limits, "memory_limit"),
            found.speeds,
            is_virtual(devices),
            meets(engine.module, workload.batchnorm, len(devices)),
            bool(engine.team.graphs),
            not engine.optimizer.whole,
        )
        setting = "The devices' free memory" if self._limits is None else "memory_limit"
        least = replace(self._splitter, accumulate=engine.recovery.training.accumulate)
        plan = forecast.choose(least, batch_size, self._auto, setting)
        splitter = plan.splitter if self._auto else replace(least, accumulate=plan.accumulate)
        engine.recovery.training = engine.recovery.evaluation = splitter
        engine.place(plan.state if any(plan.state) else [1] * len(devices))
        self._rows, self._length = batch_size, max(self._length, _row_length(batch, size, self._dim))


def _row_length(batch: Any, size: int, dim: int) -> int:
    return sum(tensor.numel() for tensor in tree.tensors(cut(batch, slice(0, 1), size, dim)))
