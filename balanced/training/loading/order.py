"""One sample order and one random stream, both functions of the seed and the step alone.

That makes strategies comparable step by step, and lets a run resume on other devices.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from balanced.training.loading.permutation import Permutation
from balanced.utils.seeding import mix, seed_gpu, seed_host


def seed_step(seed: int, step: int, rank: int, gpus: Iterable[torch.device]) -> None:
    """Seed the generators for one step, differently on every rank and GPU, so that no two share a dropout mask."""
    seed_host(mix(seed, "step", step, rank))
    for gpu in gpus:
        seed_gpu(gpu, mix(seed, step, rank, gpu.index))


@dataclass(frozen=True)
class Order:
    """The order of the samples in every epoch."""

    samples: int
    batch_size: int
    seed: int
    shuffle: bool

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches, of which the last may be short."""
        return -(-self.samples // self.batch_size)

    def batches(self, start: int, stop: int) -> Iterator[tuple[int, list[int]]]:
        """Each step from `start` to before `stop`, with the indices of its samples."""
        for step in range(start, stop):
            yield step, self.indices(step, ahead=True)

    def indices(self, step: int, ahead: bool = False) -> list[int]:
        """The samples of the batch after `step` steps. `ahead` prepares those of the next steps."""
        epoch, position = divmod(step, self.steps_per_epoch)
        start, stop = position * self.batch_size, min((position + 1) * self.batch_size, self.samples)
        if not self.shuffle:
            return list(range(start, stop))
        if epoch not in self._permutations:
            self._permutations.clear()
            self._permutations[epoch] = Permutation(self.samples, mix(self.seed, "epoch", epoch))
        return self._permutations[epoch].part(start, stop, ahead)

    def state_dict(self, step: int) -> dict[str, Any]:
        """What a checkpoint stores after `step` steps."""
        return {"samples": self.samples, "batch_size": self.batch_size, "seed": self.seed, "shuffle": self.shuffle}

    def check(self, state: Mapping[str, Any], step: int) -> None:
        """Warn if a checkpoint with the same settings had other samples. These settings leave no room for that."""

    @cached_property
    def _permutations(self) -> dict[int, Permutation]:
        """That of the epoch last asked for."""
        return {}
