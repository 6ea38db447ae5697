"""The one path to a plan, for the trainer, `balanced plan` and `BalancedStep`: measure, model the costs, choose."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from balanced.base_strategy import Setup
from balanced.core.split import Splitter
from balanced.engine.cuda_graphs.policy import AUTO
from balanced.memory.budget import budgets
from balanced.memory.solver import Plan
from balanced.planning.cost_model import CostModel
from balanced.planning.measure import MakeProfiler, Measurements, ProfileTooLargeError, measure_devices
from balanced.planning.profiler import MemoryProfiler, Workload
from balanced.planning.sharded_profiler import ShardedProfiler
from balanced.replication.sync_batchnorm.layers import DEVICE0, normalises, syncs_batchnorm
from balanced.utils.capabilities import STRATEGIES
from balanced.utils.errors import SettingError
from balanced.utils.units import format_bytes

log = logging.getLogger("balanced")
NO_ROOM_FOR_GRAPHS = "as they would not fit the memory that is allowed"


@dataclass(frozen=True)
class Planner:
    """Chooses the split, the micro-batches, recomputation and the shards of optimizer state, to stay within memory."""

    strategy: str
    setup: Setup
    limits: Sequence[int] | None  # None: the budgets follow from free memory
    setting: str  # the source of the budgets for error messages, such as `memory_limit=4GiB`
    virtual: bool
    averaged: Sequence[int] | None = None  # each device's bytes of the weight average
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
        enough: Callable[[Measurements], bool] = lambda found: False,
    ) -> Measurements:
        """Profile a few rows on each kind of device; see `Workload` and `measure_devices`. Every rank must call it.

        Where recomputation is a choice, they are profiled with it too, unless the figures without it are `enough`.
        """
        setup, capabilities, recomputation = self.setup, STRATEGIES[self.strategy], self.setup.recomputation
        options = setup.update.precision, setup.batchnorm if capabilities.honours("batchnorm") else DEVICE0, most_rows
        workload = Workload(setup.module, setup.loss_fn, setup.make_optimizer, training, evaluation, batch, *options)
        own = setup.devices if setup.world.size == 1 else [setup.devices[setup.world.rank]]
        gathers = (gathered or capabilities.gathers_outputs) and not capabilities.shards_weights
        profiler: MakeProfiler = MemoryProfiler
        if capabilities.shards_weights:
            profiler = partial(ShardedProfiler, ranks=len(setup.devices))

        def profile(recompute: bool) -> Measurements:
            work = replace(workload, recomputation=recomputation.everywhere() if recompute else None)
            return measure_devices(work, own, setup.world, allocator, gathers, profiler)

        always = len(recomputation.devices) == len(setup.devices)
        try:
            found = profile(always)
        except ProfileTooLargeError:
            if always or not recomputation.optional:
                raise
            return profile(True)
        if always or not recomputation.optional or enough(found):
            return found
        with suppress(ProfileTooLargeError):
            return replace(found, recomputing=profile(True).costs)
        return found

    def free(self, found: Measurements) -> list[int]:
        """Each device's free bytes under this strategy."""
        return found.free_for_ranks if STRATEGIES[self.strategy].process_per_device else found.free

    def cost_model(self, found: Measurements) -> CostModel:
        """What the measurements predict for this strategy."""
        setup = self.setup
        return CostModel(
            self.strategy,
            found.costs,
            budgets(self.free(found), self.limits, self.setting.partition("=")[0]),
            found.speeds,
            self.virtual,
            syncs_batchnorm(setup.module, setup.batchnorm, len(setup.devices)),
            bool(setup.graphs),
            setup.shard_optimizer,
            found.recomputing,
            normalises(setup.module),
            setup.graphs == AUTO,
            self.averaged,
        )

    def choose(
        self, found: Measurements, asked: Splitter, batch: int, auto: bool, accumulate_key: str | None = None
    ) -> tuple[Plan, Splitter]:
        """The plan and its splitter, which keeps the shares of `asked` unless they are `auto`.

        The setup's recomputation is switched on where the plan needs it.
        """
        cost_model = self.cost_model(found)
        if (plan := cost_model.find(asked, batch, auto)) is None:
            raise SettingError(cost_model.refusal(asked, batch, self.setting))
        peaks, allowed = (", ".join(map(format_bytes, sizes)) for sizes in (plan.peaks, cost_model.budgets))
        log.info(
            "Planned in %.1f s: the split %s, with predicted peaks %s, within budgets of %s.",
            *(time.monotonic() - self._start, list(plan.split), peaks, allowed),
        )
        recomputation = self.setup.recomputation
        if added := plan.recomputing - recomputation.devices:
            recomputation.devices |= added
            log.warning("To stay within memory, %s.", recomputation.describe(added))
        if more := plan.accumulate > asked.accumulate:
            where = f", where {accumulate_key}={asked.accumulate}" if accumulate_key else ""
            effect = " BatchNorm sees one at a time." if normalises(self.setup.module) else ""
            log.warning("The plan runs each batch in %d micro-batches%s.%s", plan.accumulate, where, effect)
        fitted = sum(plan.split) if more or asked.fitted else 0
        return plan, replace(plan.splitter if auto else asked, accumulate=plan.accumulate, fitted=fitted)
