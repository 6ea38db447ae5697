"""The training steps' sums, from the devices to the run's progress."""

import copy
import math
from typing import Any, NamedTuple

from balanced.comm.world import World
from balanced.core.metrics import PendingSums, Sums, add_up, means
from balanced.training.checkpoint.state import Progress
from balanced.training.loading.order import Order
from balanced.training.loading.source import listed
from balanced.utils.errors import RunError

NOT_FINITE = "Lower optimizer.lr, set trainer.clip_norm or check the data. No such weights were saved."


def samples_of(order: Order, step: int) -> str:
    """The samples of a step's batch, for a message. Steps count from 0."""
    [(_, indices)] = order.batches(step, step + 1)
    return listed(indices)


def loss_not_finite(what: str, part: str, order: Order, step: int) -> RunError:
    """The error for a loss that is NaN or infinite. It names the samples that may be at fault."""
    earlier = ""
    if part == "data.train" and step:
        earlier = f"Or the step before had a gradient that was not finite, on {samples_of(order, step - 1)}. "
    return RunError(f"{what}, on {part}'s {samples_of(order, step)}. {earlier}{NOT_FINITE}")


class PendingSteps(NamedTuple):
    """The steps up to `step`, on which the devices may still be working."""

    step: int
    lr: Any  # of that step
    reading: PendingSums


class MetricBuffer:
    """Holds each step's sums on their device, so that the host waits for them only when it logs."""

    def __init__(self, progress: Progress, world: World, order: Order) -> None:
        self._progress, self._world, self._order = progress, world, order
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
                raise loss_not_finite(what, "data.train", self._order, step)
            progress.window = add_up([progress.window, sums])
            progress.epoch = add_up([progress.epoch, sums]) if step % self._order.steps_per_epoch else sums

    def scalars(self, pending: PendingSteps) -> dict[str, float]:
        """The means since the last call."""
        window, self._progress.window = self._progress.window, {}
        scalars = {f"train/{name}": mean for name, mean in means(window).items()}
        return scalars | ({"train/lr": float(pending.lr)} if window and pending.lr is not None else {})
