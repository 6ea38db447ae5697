"""One sample order and one random stream, both functions of the seed and the step alone.

That makes strategies comparable step by step, and lets a run resume on other devices.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from balanced.utils.seeding import mix, seed_gpu, seed_host


def seed_step(seed: int, step: int, rank: int, gpus: Iterable[torch.device]) -> None:
    """Seed the generators for one step, differently on every rank and GPU, so that no two share a dropout mask."""
    seed_host(mix(seed, "step", step, rank))
    for gpu in gpus:
        seed_gpu(gpu, mix(seed, step, rank, gpu.index))


@dataclass(frozen=True)
class Order:
    """The order of the samples in every epoch. Checkpoints store its fields by name."""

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
        indices = None
        for step in range(start, stop):
            epoch, position = divmod(step, self.steps_per_epoch)
            if indices is None or position == 0:
                generator = torch.Generator().manual_seed(mix(self.seed, "epoch", epoch))
                indices = (
                    torch.randperm(self.samples, generator=generator) if self.shuffle else torch.arange(self.samples)
                )
            yield step, indices[position * self.batch_size : (position + 1) * self.batch_size].tolist()
