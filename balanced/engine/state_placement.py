"""Sharding the optimizer state of an unplanned run by its first real pass, at no extra call of the model."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from balanced.memory.budget import free_parts, less_margin
from balanced.memory.optimizer_cost import measure_state
from balanced.memory.solver import Curve, Device, assess
from balanced.memory.tracker import MemoryTracker

_ALIKE = 0.05  # budgets this close are the same, or noise in the free memory would move the state


class StatePlacer:
    """Gives the solver each device's budget and measured peak. Not `needed` if budgets and shares are even."""

    def __init__(self, devices: Sequence[torch.device], shares: Sequence[int]) -> None:
        self._devices, budgets = devices, [less_margin(size) for size in free_parts(devices)]
        alike = min(budgets) > (1 - _ALIKE) * max(budgets)
        self._budgets = [2**40] * len(devices) if alike else budgets
        self.needed = not alike or max(shares) - min(shares) > 1
        self.tracker = MemoryTracker(devices)

    def state_split(self, template: Optimizer, weights: int) -> list[int] | None:
        """Bytes of state for each device; None if there is no state. `weights` is a replica's bytes."""
        state, gpus = measure_state(template), any(device.type == "cuda" for device in self._devices)
        devices = []
        for i, (device, budget) in enumerate(zip(self._devices, self._budgets, strict=True)):
            peak = Curve(((weights + self.tracker.peak[i], 0),))
            updating = weights + self.tracker.live[i] + state.spike
            devices.append(Device(budget, 0, peak, peak, updating, state.scratch, slow=gpus and device.type != "cuda"))
        return assess(devices, [1] * len(devices), 1, state.total).state_split
