"""The training steps' sums, from the devices to the run's progress."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from balanced.comm.world import World
from balanced.core.metrics import PendingSums, Sums, add_up, means
from balanced.training.checkpoint.state import Progress
from balanced.training.loading.batches import BatchSource
from balanced.utils.errors import RunError

NOT_FINITE = "Lower optimizer.lr, set trainer.clip_norm or check the data. No such weights were saved."


def task_means(task: Any, sums: Mapping[str, float]) -> dict[str, float]:
    """The means, and what a task's `derived_metrics` makes of them, such as perplexity."""
    found = means(sums) if sums else {}
    return found | task.derived_metrics(dict(found)) if found and hasattr(task, "derived_metrics") else found


def loss_not_finite(what: str, batches: BatchSource, step: int) -> RunError:
    """The error for a loss that is NaN or infinite. It names the samples that may be at fault."""
    part, earlier = batches.source.name, ""
    if part == "data.train" and step:
        earlier = f"Or the step before had a gradient that was not finite, on {batches.samples_of(step - 1)}. "
    return RunError(f"{what}, on {part}'s {batches.samples_of(step)}. {earlier}{NOT_FINITE}")


class PendingSteps(NamedTuple):
    """The steps up to `step`, on which the devices may still be working."""

    step: int
    lr: Any  # of that step
    reading: PendingSums


class MetricBuffer:
    """Holds each step's sums on their device, so that the host waits for them only when it logs."""

    def __init__(self, progress: Progress, world: World, batches: BatchSource, task: Any) -> None:
        self._progress, self._world, self._batches, self._task = progress, world, batches, task
        self._unread: list[Sums | None] = []
        self._lr: Any = None

    def note(self, sums: Sums | None, lr: Any) -> None:
        """Keep a step's sums and learning rate."""
        self._unread.append(sums)
        self._lr = copy.deepcopy(lr)  # a scheduler changes a tensor in place

    def flush(self) -> PendingSteps:
        """Start copying the kept sums to the host, without waiting."""
        unread, self._unread = self._unread, []
        return PendingSteps(self._progress.step, self._lr, PendingSums(unread))

    def add(self, pending: PendingSteps) -> None:
        """Wait for these steps, and add all ranks' sums to the progress. Every rank must call it."""
        progress, ranks = self._progress, self._world.gather(pending.reading.result())
        for step, parts in enumerate(zip(*ranks, strict=True), pending.step - len(ranks[0])):
            sums = add_up(parts)
            if not math.isfinite(sums["loss"]):
                what = f"The loss is not finite ({sums['loss']}) at step {step + 1}"
                raise loss_not_finite(what, self._batches, step)
            progress.window = add_up([progress.window, sums])
            progress.epoch = sums if self._batches.ends_epoch(step) else add_up([progress.epoch, sums])

    def scalars(self, pending: PendingSteps) -> dict[str, float]:
        """The means since the last call."""
        window, self._progress.window = self._progress.window, {}
        scalars = {f"train/{name}": mean for name, mean in task_means(self._task, window).items()}
        return scalars | ({"train/lr": float(pending.lr)} if window and pending.lr is not None else {})
