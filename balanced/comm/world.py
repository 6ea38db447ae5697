"""The processes of a run, and what they tell each other on the host."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from balanced.utils import torch_internals
from balanced.utils.heartbeat import heartbeat

T = TypeVar("T")


class World:
    """The ranks of a run: one by default. `group` is a gloo group, so that agreeing never waits for a GPU."""

    def __init__(self, rank: int = 0, size: int = 1, group: Any = None, store: Any = None) -> None:
        self.rank, self.size, self.store = rank, size, store
        self._group = group
        self.shared_seed = 0  # set for each step, to the same value on every rank
        self.stop_signal = 0  # set by a signal handler
        self._agreed_signal = self._own_graphs = self._compilations = 0

    @property
    def stopping(self) -> int:
        """The signal that ends the run, or 0. All ranks learn of it at the same step."""
        return self.stop_signal if self.size == 1 else self._agreed_signal

    @property
    def compilations(self) -> int:
        """A count that grows in each step in which any rank compiles, as all then wait for that one."""
        return torch_internals.graphs_compiled() if self.size == 1 else self._compilations

    def agree(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether any rank has it set."""
        if self.size == 1:
            return list(flags)
        before, self._own_graphs = self._own_graphs, torch_internals.graphs_compiled()
        values = torch.tensor([self.stop_signal, self._own_graphs != before, *flags])
        with heartbeat.wait():
            dist.all_reduce(values, dist.ReduceOp.MAX, self._group)
        self._agreed_signal, compiled, *agreed = values.tolist()
        self._compilations += compiled
        return [bool(flag) for flag in agreed]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with heartbeat.wait():
            dist.all_gather_object(values, value, self._group)
        return values

    def collect(self, value: T) -> list[T]:
        """Every rank's `value` on rank 0, and nothing on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        with heartbeat.wait():
            dist.gather_object(value, values or None, 0, self._group)
        return values

    def gather_numbers(self, number: int, size: int) -> list[int]:
        """`gather` in one short message, for a whole number that fits in `size` bytes on every rank."""
        numbers = torch.empty(self.size, size, dtype=torch.uint8)
        own = torch.frombuffer(bytearray(number.to_bytes(size, "little")), dtype=torch.uint8)
        with heartbeat.wait():
            dist.all_gather(list(numbers), own, self._group)
        return [int.from_bytes(each, "little") for each in numbers.tolist()]

    def concatenate(self, part: Tensor, rank: int) -> Tensor | None:
        """All ranks' host tensors of one shape, joined by rows, on `rank`. The others get None."""
        if self.size == 1:
            return part
        whole = part.new_empty(self.size * len(part), *part.shape[1:]) if self.rank == rank else None
        with heartbeat.wait():
            dist.gather(part, None if whole is None else list(whole.chunk(self.size)), rank, self._group)
        return whole

    def scatter(self, whole: Tensor | None, part: Tensor) -> None:
        """The reverse of `concatenate`: fill `part` with this rank's rows of rank 0's `whole`."""
        if self.size == 1 and whole is not None:
            part.copy_(whole)
            return
        with heartbeat.wait():
            dist.scatter(part, None if whole is None else list(whole.chunk(self.size)), 0, self._group)
