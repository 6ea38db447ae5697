"""A dataset as the trainer sees it: a batch for each step, in epochs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from balanced.comm.world import World
from balanced.core.split import Splitter
from balanced.training.loading.loader import Loader
from balanced.training.loading.order import Order
from balanced.training.loading.source import Source, listed

_SETTINGS = {"seed": "seed", "batch_size": "trainer.batch_size", "sampler": "data.sampler"}
_INDEXED_SETTINGS = {"shuffle": "trainer.shuffle", "samples": "len(data.train)"}


class BatchSource(ABC):
    """The batches of one dataset. Each method takes a number of steps that the loader has handed out, or fewer."""

    source: Source  # samples to look at before the first step: all of them, or the first of a stream
    samples: int | None  # in an epoch. None for a stream with no `__len__`
    batch_size: int
    epochs: int | None
    max_steps: int | None

    @property
    def total_steps(self) -> int | None:
        """The number of batches, as far as it is known at the start. A stream may end sooner."""
        by_epochs = self.epochs and self.samples and self.epochs * -(-self.samples // self.batch_size)
        return min((limit for limit in (by_epochs, self.max_steps) if limit), default=None)

    def is_last(self, step: int) -> bool:
        """Whether no batch is left after `step` steps."""
        return any(limit and done >= limit for done, limit in ((step, self.max_steps), (self.epoch(step), self.epochs)))

    @abstractmethod
    def epoch(self, step: int) -> int:
        """The number of epochs that are complete after `step` steps."""

    def ends_epoch(self, step: int) -> bool:
        """Whether the batch after `step` steps would be the first of an epoch."""
        return step == 0 or self.epoch(step) > self.epoch(step - 1)

    @abstractmethod
    def samples_of(self, step: int) -> str:
        """The samples of the batch after `step` steps, for a message."""

    @abstractmethod
    def loader(self, step: int, world: World, splitter: Splitter, workers: int, pin: bool) -> Loader:
        """The batches after `step` steps. It can be gone through more than once."""

    @abstractmethod
    def first(self, count: int, most_bytes: float | None = None) -> Source:
        """A source that has at least the first `count` samples, or as many of a stream's as fit in `most_bytes`."""

    @abstractmethod
    def signature(self) -> str:
        """Which samples come first, for ranks to compare."""

    @abstractmethod
    def state_dict(self, step: int) -> dict[str, Any]:
        """With the step, this is every random state and the place in the data. Every rank calls it."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any], step: int) -> None:
        """Go to the place that `state_dict(step)` noted."""

    def differences(self, state: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """The settings by which a checkpoint's batches are not these: each with its value then and now."""
        both = state, self.state_dict(0)
        then, now = ("a stream" if "stream" in each else "an indexed dataset" for each in both)
        names = _SETTINGS | ({} if "stream" in state else _INDEXED_SETTINGS)
        pairs = {"data.train": (then, now)} | {name: (state.get(key), both[1].get(key)) for key, name in names.items()}
        return {name: (then, now) for name, (then, now) in pairs.items() if then != now}

    def close(self) -> None:  # noqa: B027
        """End any process that reads ahead. A later loader starts a new one."""


@dataclass
class IndexedBatches(BatchSource):
    """The batches of a dataset with `__len__` and `__getitem__`."""

    source: Source
    order: Order
    epochs: int | None = 1
    max_steps: int | None = None

    def __post_init__(self) -> None:
        self.samples, self.batch_size = self.order.samples, self.order.batch_size

    def epoch(self, step: int) -> int:
        return step // self.order.steps_per_epoch

    def samples_of(self, step: int) -> str:
        return listed(self.order.indices(step))

    def loader(self, step: int, world: World, splitter: Splitter, workers: int, pin: bool) -> Loader:
        return Loader(self.source, self.order, range(step, self.total_steps or 0), world, splitter, workers, pin)

    def first(self, count: int, most_bytes: float | None = None) -> Source:
        return self.source

    def signature(self) -> str:
        return self.samples_of(0)

    def state_dict(self, step: int) -> dict[str, Any]:
        return self.order.state_dict(step)

    def load_state_dict(self, state: Mapping[str, Any], step: int) -> None:
        self.order.check(state, step)
