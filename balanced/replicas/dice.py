"""A random stream per replica, so that dropout masks differ and do not depend on thread timing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch


class Dice:
    """Stands in for its device's default generator between `take` and `put_back`."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._own = torch.Generator(device if on_gpu else "cpu")
        self._default = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        self._on_gpu = on_gpu
        self._seed = 0

    def seed(self, seed: int) -> None:
        self._seed = seed
        self._own.manual_seed(seed)

    def state(self) -> torch.Tensor:
        """The position of a GPU's stream, for `restore`."""
        return self._own.get_state()

    def restore(self, state: torch.Tensor) -> None:
        self._own.set_state(state)

    def used(self) -> bool:
        if self._on_gpu:
            return self._own.get_offset() > 0
        return not torch.equal(self._own.get_state(), torch.Generator().manual_seed(self._seed).get_state())

    def take(self) -> None:
        if self._on_gpu:  # by reference, so that a captured graph draws from this stream too
            self._outer = self._default.graphsafe_get_state()
            self._default.graphsafe_set_state(self._own)
        else:
            self._outer = self._default.clone_state()
            self._default.set_state(self._own.get_state())

    def put_back(self) -> None:
        if self._on_gpu:
            self._default.graphsafe_set_state(self._outer)
        else:
            self._own.set_state(self._default.get_state())
            self._default.set_state(self._outer.get_state())


def _draw(count: int, generator: torch.Generator) -> list[int]:
    return torch.randint(2**62, (count,), generator=generator, device="cpu").tolist()


@contextmanager
def thrown(dice: Sequence[Dice]) -> Iterator[None]:
    """Seed `dice` from the CPU's generator, so that `torch.manual_seed` governs them.

    That generator moves on only if a replica drew a number, as it would with the bare module.
    """
    for die, seed in zip(dice, _draw(len(dice), torch.default_generator.clone_state()), strict=True):
        die.seed(seed)
    yield
    if any(die.used() for die in dice):
        _draw(len(dice), torch.default_generator)
