"""The training steps' sums, from the devices to the run's progress."""

import copy
import math
from typing import Any, NamedTuple

from balanced.errors import RunError
from balanced.sums import Reading, Sums, add_up, means
from balanced.training.state import Progress
from balanced.world import World

NOT_FINITE = "Lower optimizer.lr, set trainer.clip_norm or check the data. No such weights were saved."


class Page(NamedTuple):
    """The steps up to `step`, on which the devices may still be working."""

    step: int
    lr: Any  # of that step
    reading: Reading


class Ledger:
    def __init__(self, progress: Progress, world: World, steps_per_epoch: int) -> None:
        self._progress, self._world, self._steps_per_epoch = progress, world, steps_per_epoch
        self._unread: list[Sums | None] = []
        self._lr: Any = None

    def note(self, sums: Sums | None, lr: Any) -> None:
        self._unread.append(sums)
        self._lr = copy.deepcopy(lr)  # a scheduler changes a tensor in place

    def close_page(self) -> Page:
        """The host does not wait."""
        unread, self._unread = self._unread, []
        return Page(self._progress.step, self._lr, Reading(unread))

    def add(self, page: Page) -> None:
        """Every rank must call it. It waits for the page's steps."""
        progress, ranks = self._progress, self._world.gather(page.reading.result())
        for step, parts in enumerate(zip(*ranks, strict=True), page.step - len(ranks[0])):
            sums = add_up(parts)
            if not math.isfinite(sums["loss"]):
                raise RunError(f"The loss is not finite ({sums['loss']}) at step {step + 1}. {NOT_FINITE}")
            progress.window = add_up([progress.window, sums])
            progress.epoch = add_up([progress.epoch, sums]) if step % self._steps_per_epoch else sums

    def scalars(self, page: Page) -> dict[str, float]:
        """The means since the last call."""
        window, self._progress.window = self._progress.window, {}
        scalars = {f"train/{name}": mean for name, mean in means(window).items()}
        return scalars | ({"train/lr": float(page.lr)} if window and page.lr is not None else {})
