"""Planning for `BalancedStep`, which sees no data before its first batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from balanced.base_strategy import Setup
from balanced.core.batch import cut
from balanced.core.devices import is_virtual
from balanced.engine.engine import Engine
from balanced.memory.budget import FROM_FREE_MEMORY
from balanced.planning.measure import Measurements
from balanced.planning.plan import NO_ROOM_FOR_GRAPHS, Planner
from balanced.utils import pytree
from balanced.utils.units import format_bytes


class Replanner:
    """Plans on the first batch, and again for more rows, longer ones or more trained weights: for the most so far."""

    def __init__(self, engine: Engine, setup: Setup, limits: Sequence[int] | None, auto: bool, dim: int) -> None:
        self._engine, self._setup, self._limits, self._auto, self._dim = engine, setup, limits, auto, dim
        self._setting = f"memory_limit=[{', '.join(map(format_bytes, limits))}]" if limits else FROM_FREE_MEMORY
        # The user's function may know the weights by identity, so it gets the module's own and not the profiler's.
        # Not so for an optimizer that wraps another: measuring would step the inner one.
        if not engine.optimizer.nested:
            self._setup = replace(setup, make_optimizer=lambda _: setup.make_optimizer(list(setup.module.parameters())))
        self._rows, self._length, self._trained = 0, 0, set[int]()
        self._longest: Measurements | None = None
        engine.optimizer.awaits_plan = True

    def _trained_now(self) -> set[int]:
        return {id(p) for group in self._engine.optimizer.param_groups for p in group["params"] if p.requires_grad}

    def covers(self, batch: Any, size: int) -> bool:
        """Whether the current plan holds for this batch."""
        if not self._trained_now() <= self._trained:
            return False
        if size == 1 < self._rows:  # it cannot be cut further, and would not show what a row costs
            return True
        return size <= self._rows and _row_length(batch, size, self._dim) <= self._length

    def plan(self, batch: Any, size: int) -> None:
        """Plan for this batch and all before it, and put the plan into effect."""
        engine, recovery, trained = self._engine, self._engine.recovery, self._trained_now()
        engine.refresh()
        graphs = bool(engine.replica_set.graphs) and self._setup.graphs
        setup = replace(self._setup, graphs=graphs, shard_optimizer=not engine.optimizer.whole)
        planner = Planner("balanced", setup, self._limits, self._setting, is_virtual(setup.devices))
        length, batch_size = _row_length(batch, size, self._dim), max(size, self._rows, sum(setup.splitter.split or ()))
        if (found := self._longest) is None or length >= self._length or not trained <= self._trained:
            found = planner.measure(batch_size, lambda n: cut(batch, slice(0, n), size, self._dim), most_rows=size)
        else:
            length = self._length
        least = replace(setup.splitter, accumulate=recovery.training.accumulate, fitted=recovery.training.fitted)
        recomputed = setup.recomputation.devices
        plan, recovery.training = planner.choose(found, least, batch_size, self._auto)
        if plan.eager:
            engine.replica_set.policy.give_up(NO_ROOM_FOR_GRAPHS)
        if plan.eager or setup.recomputation.devices != recomputed:
            engine.replica_set.drop_graphs()
        recovery.evaluation = replace(
            recovery.training, accumulate=max(plan.accumulate, recovery.evaluation.accumulate)
        )
        engine.optimizer.awaits_plan = False
        engine.place(plan.state_split or [1] * len(setup.devices))
        self._length, self._trained = length, self._trained | trained
        self._rows, self._longest = (batch_size, found) if size > 1 else (1, None)


def _row_length(batch: Any, size: int, dim: int) -> int:
    return sum(tensor.numel() for tensor in pytree.tensors(cut(batch, slice(0, 1), size, dim)))
