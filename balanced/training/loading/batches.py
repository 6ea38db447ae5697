"""A dataset as the trainer sees it: a batch for each step, in epochs."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from balanced.comm.world import World
from balanced.core.split import Splitter
from balanced.training.loading.loader import Loader
from balanced.training.loading.order import Order
from balanced.training.loading.source import Source, listed


@dataclass(frozen=True)
class BatchSource:
    """The batches of one dataset. Each method takes a number of steps that the loader has handed out, or fewer."""

    source: Source
    order: Order
    epochs: int | None = 1
    max_steps: int | None = None

    @property
    def samples(self) -> int | None:
        """The number of samples in an epoch. None while it is unknown."""
        return self.order.samples

    @property
    def total_steps(self) -> int | None:
        """The number of batches. None while it is unknown."""
        return min(
            limit for limit in (self.epochs and self.epochs * self.order.steps_per_epoch, self.max_steps) if limit
        )

    def is_last(self, step: int) -> bool:
        """Whether no batch is left after `step` steps."""
        return step >= (self.total_steps or 0)

    def epoch(self, step: int) -> int:
        """The number of epochs that are complete after `step` steps."""
        return step // self.order.steps_per_epoch

    def ends_epoch(self, step: int) -> bool:
        """Whether the batch after `step` steps would be the first of an epoch."""
        return step % self.order.steps_per_epoch == 0

    def samples_of(self, step: int) -> str:
        """The samples of the batch after `step` steps, for a message."""
        [(_, indices)] = self.order.batches(step, step + 1)
        return listed(indices)

    def loader(self, step: int, world: World, splitter: Splitter, workers: int, pin: bool) -> Loader:
        """The batches after `step` steps. It can be gone through more than once."""
        return Loader(self.source, self.order, range(step, self.total_steps or 0), world, splitter, workers, pin)

    def state_dict(self, step: int) -> dict[str, Any]:
        """With the step, this is every random state and the place in the data. Every rank calls it."""
        return asdict(self.order)

    def differences(self, state: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The settings by which a checkpoint's batches are not these: each with its value then and now."""
        names = {"seed": "seed", "batch_size": "trainer.batch_size", "shuffle": "trainer.shuffle"}
        pairs = {name: (state[key], getattr(self.order, key)) for key, name in names.items()}
        pairs["len(data.train)"] = state["samples"], self.order.samples
        return {name: (then, now) for name, (then, now) in pairs.items() if then != now}

    def load_state_dict(self, state: Mapping[str, Any], step: int) -> None:
        """Go to the place that `state_dict(step)` noted."""
