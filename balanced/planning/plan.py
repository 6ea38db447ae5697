"""The one path to a plan, for the trainer, `balanced plan` and `BalancedStep`: measure, model the costs, choose."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from balanced.base_strategy import Setup
from balanced.core.split import Splitter
from balanced.memory.budget import budgets
from balanced.memory.solver import Plan
from balanced.planning.cost_model import CostModel
from balanced.planning.measure import Measurements, measure_devices
from balanced.planning.profiler import Workload
from balanced.replication.sync_batchnorm.layers import DEVICE0, normalises, syncs_batchnorm
from balanced.utils.capabilities import STRATEGIES
from balanced.utils.errors import SettingError
from balanced.utils.units import format_bytes

log = logging.getLogger("balanced")


@dataclass(frozen=True)
class Planner:
    """Chooses the split, the micro-batches and the shards of optimizer state that keep a strategy within its memory."""

    strategy: str
    setup: Setup
    limits: Sequence[int] | None  # None: the budgets follow from free memory
    setting: str  # the source of the budgets for error messages, such as `memory_limit=4GiB`
    virtual: bool
    _start: float = field(default_factory=time.monotonic)

    def measure(
        self,
        batch: int,
        training: Callable[[int], Any],
        evaluation: Callable[[int], Any] | None = None,
        *,
        most_rows: int | None = None,
        allocator: bool = True,
        gathered: bool = False,
    ) -> Measurements:
        """Profile a few rows on each kind of device; see `Workload` and `measure_devices`. Every rank must call it."""
        setup, capabilities = self.setup, STRATEGIES[self.strategy]
        options = setup.update.precision, setup.batchnorm if capabilities.honours("batchnorm") else DEVICE0, most_rows
        workload = Workload(setup.module, setup.loss_fn, setup.make_optimizer, training, evaluation, batch, *options)
        own = setup.devices if setup.world.size == 1 else [setup.devices[setup.world.rank]]
        return measure_devices(workload, own, setup.world, allocator, gathered or capabilities.gathers_outputs)

    def cost_model(self, found: Measurements) -> CostModel:
        """What the measurements predict for this strategy."""
        setup, allowed = self.setup, budgets(found.free, self.limits, self.setting.partition("=")[0])
        synced = syncs_batchnorm(setup.module, setup.batchnorm, len(setup.devices))
        return CostModel(
            self.strategy, found.costs, allowed, found.speeds, self.virtual, synced, setup.graphs, setup.shard_optimizer
        )

    def choose(
        self, found: Measurements, asked: Splitter, batch: int, auto: bool, accumulate_key: str | None = None
    ) -> tuple[Plan, Splitter]:
        """The plan and the splitter that carries it out. It keeps the shares of `asked` unless they are `auto`."""
        cost_model = self.cost_model(found)
        if (plan := cost_model.find(asked, batch, auto)) is None:
            raise SettingError(cost_model.refusal(asked, batch, self.setting))
        peaks, allowed = (", ".join(map(format_bytes, sizes)) for sizes in (plan.peaks, cost_model.budgets))
        log.info(
            "Planned in %.1f s: the split %s, with predicted peaks %s, within budgets of %s.",
            *(time.monotonic() - self._start, list(plan.split), peaks, allowed),
        )
        if more := plan.accumulate > asked.accumulate:
            where = f", where {accumulate_key}={asked.accumulate}" if accumulate_key else ""
            effect = " BatchNorm sees one at a time." if normalises(self.setup.module) else ""
            log.warning("The plan runs each batch in %d micro-batches%s.%s", plan.accumulate, where, effect)
        fitted = sum(plan.split) if more or asked.fitted else 0
        return plan, replace(plan.splitter if auto else asked, accumulate=plan.accumulate, fitted=fitted)
