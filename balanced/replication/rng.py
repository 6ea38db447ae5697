"""A random stream per replica, so that dropout masks differ and do not depend on thread timing."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch


class ReplicaRng:
    """A replica's generators, which stand in for the default ones between `install` and `uninstall`."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self._cpu = torch.Generator()
        self._own = torch.Generator(device) if self.on_gpu else self._cpu
        self._default = torch.cuda.default_generators[device.index] if self.on_gpu else torch.default_generator
        self._seed, self._on_cpu = 0, False

    def seed(self, seed: int, on_cpu: bool, cpu_lock: threading.Lock) -> None:
        """Start a pass. With `on_cpu`, a replica on a GPU has its own random stream on the CPU too.

        The process has one default generator for the CPU, so only the holder of `cpu_lock` may replace or rewind it.
        """
        self._seed, self._on_cpu, self._cpu_lock = seed, on_cpu or not self.on_gpu, cpu_lock
        self._own.manual_seed(seed)
        if on_cpu:
            self._cpu.manual_seed(seed)

    def state(self) -> torch.Tensor:
        """The position of a GPU's stream, for `restore`."""
        return self._own.get_state()

    def restore(self, state: torch.Tensor) -> None:
        self._own.set_state(state)

    def used_cpu(self) -> bool:
        """Whether it has drawn a number on the CPU since `seed`."""
        if not self._on_cpu:
            return False
        return not torch.equal(self._cpu.get_state(), torch.Generator().manual_seed(self._seed).get_state())

    def used(self) -> bool:
        """Whether it has drawn a number since `seed`."""
        return (self.on_gpu and self._own.get_offset() > 0) or self.used_cpu()

    def install(self) -> None:
        """Make these the default generators."""
        self._switch_cpu(False, self._on_cpu)
        if self.on_gpu:  # by reference, so that a captured graph draws from this stream too
            self._outer = self._default.graphsafe_get_state()
            self._default.graphsafe_set_state(self._own)

    def uninstall(self) -> None:
        if self.on_gpu:
            self._default.graphsafe_set_state(self._outer)
        self._switch_cpu(self._on_cpu, False)

    @contextmanager
    def holding_cpu(self, hold: bool) -> Iterator[None]:
        """While installed: hold the CPU's default generator for a block, or leave it to the other replicas."""
        self._switch_cpu(before := self._on_cpu, hold)
        self._on_cpu = hold
        try:
            yield
        finally:
            self._switch_cpu(hold, before)
            self._on_cpu = before

    def _switch_cpu(self, held: bool, hold: bool) -> None:
        default = torch.default_generator
        if hold and not held:
            self._cpu_lock.acquire()
            self._outer_cpu = default.clone_state()
            default.set_state(self._cpu.get_state())
        elif held and not hold:
            self._cpu.set_state(default.get_state())
            default.set_state(self._outer_cpu.get_state())
            self._cpu_lock.release()


def _draw(count: int, generator: torch.Generator) -> list[int]:
    return torch.randint(2**62, (count,), generator=generator, device="cpu").tolist()


@contextmanager
def seeding(rngs: Sequence[ReplicaRng], on_cpu: bool = False) -> Iterator[None]:
    """Seed the replicas' generators from the CPU's, so that `torch.manual_seed` governs them.

    That generator moves on only if a replica drew a number, as it would with the bare module.
    """
    cpu_lock = threading.Lock()  # a new one, as Ctrl-C may have left the last one held
    for each, seed in zip(rngs, _draw(len(rngs), torch.default_generator.clone_state()), strict=True):
        each.seed(seed, on_cpu, cpu_lock)
    yield
    if any(each.used() for each in rngs):
        _draw(len(rngs), torch.default_generator)
