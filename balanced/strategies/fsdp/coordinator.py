"""The collectives of a pass, for ranks that do not all run the same layers.

`fully_shard` expects every rank to make the same calls. Here a rank may have no rows, skip a block, leave a weight
unused or run out of memory. So before each collective the ranks tell each other, on the host, which one they need
next. They take the earliest, and a rank that did not ask for it serves it: with its shards, or a gradient of zero.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from balanced.comm.collectives import Reduce
from balanced.comm.world import World
from balanced.core.devices import caller_stream
from balanced.memory.oom_retry import cannot_fit
from balanced.strategies.ddp.sync_batchnorm import RankSync
from balanced.strategies.fsdp.unit import Unit
from balanced.utils import torch_internals
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat
from balanced.utils.torch_internals import BatchNorm

# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_HEADER_BITS = 32


class Kind(IntEnum):
    """What a rank needs. BatchNorm waits for all ranks that are still running, so it comes after the weights."""

    GATHER = 0
    REDUCE = 1
    BATCHNORM = 2
    DONE = 3


class Request(NamedTuple):
    """One rank's next collective."""

    kind: Kind
    unit: int = 0
    bits: int = 0  # REDUCE: one for each of the unit's weights that has a gradient. DONE: 1 after a failure


class LostStepError(RunError):
    """This rank could not serve a collective that the others have entered, so the ranks cannot go on together."""


def _order(request: Request, in_backward: bool) -> tuple[int, ...]:
    """Where a request comes in a pass that runs every block. The rank that is behind goes first, and catches up."""
    if request.kind > Kind.REDUCE:
        return (request.kind,)
    if not in_backward:
        return 0, request.unit
    return 1, -request.unit - (request.kind == Kind.GATHER), request.kind  # it gathers one block ahead


def _run(collective: Callable[..., Any], output: Tensor, given: Tensor) -> None:
    """gloo would make whole copies on the GPU, so its tensors go through the host."""
    with heartbeat.wait():
        if output.is_cuda and dist.get_backend() == "gloo":
            collective(on_host := torch.empty_like(output, device="cpu"), given.cpu())
            output.copy_(on_host)
        else:
            collective(output, given)


def all_gather(output: Tensor, given: Tensor) -> None:
    """Fill `output` with every rank's `given`. It travels as bytes, so a rank that serves needs no dtype."""
    _run(_all_gather, output.view(torch.uint8), given.view(torch.uint8))


def reduce_scatter(output: Tensor, given: Tensor) -> None:
    """Fill `output` with this rank's part of the sum of every rank's `given`."""
    _run(_reduce_scatter, output, given)


class Coordinator:
    """Agrees with the other ranks on each collective, and serves theirs."""

    def __init__(self, world: World, device: torch.device) -> None:
        self._world, self._stream = world, caller_stream(0, device)
        self._units: Sequence[Unit] = ()
        self._width = 0  # of a message, in bytes
        self._reducing_on: torch.cuda.Stream | None = None
        self._failed = False
        self.serve_batchnorm: Callable[[], None] = lambda: None

    def take_over(self, units: Sequence[Unit]) -> None:
        """Run the collectives of these units from now on. With none, let go of the last."""
        self._units = units
        self._width = (_HEADER_BITS + max((len(unit.names) for unit in units), default=0)) // 8 + 1
        for index, unit in enumerate(units):
            sharded: Any = unit
            sharded.set_custom_all_gather(Collective(partial(self._gather, index)))
            sharded.set_custom_reduce_scatter(Collective(partial(self._reduce, index)))

    def wait_for(self, own: Request) -> list[Request]:
        """Serve the other ranks until `own` is next. Returns what each rank needs then."""
        if self._world.size == 1:
            return [own]
        number = own.kind | torch_internals.in_backward() << 2 | own.unit << 3 | own.bits << _HEADER_BITS
        while True:
            numbers = self._world.gather_numbers(number, self._width)
            requests = [Request(Kind(n & 3), n % 2**_HEADER_BITS >> 3, n >> _HEADER_BITS) for n in numbers]
            _, first = min((_order(r, bool(n & 4)), r) for r, n in zip(requests, numbers, strict=True))
            if first == own or first.kind == Kind.DONE:
                return requests
            with self._serving():
                self._serve(first)

    def join(self, failed: bool) -> bool:
        """Serve the other ranks until all have ended their pass. Returns whether any has `failed`."""
        self._failed = failed
        try:
            return any(request.bits for request in self.wait_for(Request(Kind.DONE, bits=failed)))
        finally:
            self._failed = False

    def _gather(self, index: int, output: Tensor, given: Tensor) -> None:
        self.wait_for(Request(Kind.GATHER, index))
        all_gather(output, given)

    def _reduce(self, index: int, output: Tensor, given: Tensor) -> None:
        unit = self._units[index]
        bits = unit.take_reached()
        assert output.numel() == unit.padded_size(bits)
        self._reducing_on = torch.cuda.current_stream() if output.is_cuda else None
        self.wait_for(Request(Kind.REDUCE, index, bits))
        reduce_scatter(output, given)

    @contextmanager
    def _serving(self) -> Iterator[None]:
        """On the stream of the passes, and in order with `fully_shard`'s own sums into the same gradients."""
        main, reducing = self._stream.cuda, self._reducing_on
        if main is not None and reducing is not None:
            main.wait_stream(reducing)
        try:
            with torch.no_grad(), torch.cuda.stream(main) if main is not None else nullcontext():
                yield
        except torch.OutOfMemoryError:
            raise LostStepError(cannot_fit([self._stream.device], "for the weights of one block")) from None
        if main is not None and reducing is not None:
            reducing.wait_stream(main)

    def _serve(self, request: Request) -> None:
        unit, ranks = self._units[request.unit], self._world.size
        if request.kind == Kind.BATCHNORM:
            self.serve_batchnorm()
        elif request.kind == Kind.GATHER:
            own = unit.shard_bytes()
            all_gather(own.new_empty(ranks * len(own)), own)
        else:
            own = torch.empty(unit.padded_size(request.bits), dtype=unit.reduce_dtype, device=self._stream.device)
            reduce_scatter(own, own.new_zeros(ranks * len(own)))
            if not self._failed:
                unit.add_gradients(request.bits, own)


class CoordinatedSync(RankSync):
    """BatchNorm's all-gathers, in turn with those of the weights."""

    def __init__(self, layers: Sequence[BatchNorm], device: torch.device, coordinator: Coordinator) -> None:
        super().__init__(layers, device)
        self._coordinator, coordinator.serve_batchnorm = coordinator, self.answer

    def exchange(self, key: Hashable, tensor: Tensor, reduce: Reduce) -> Tensor:
        self._coordinator.wait_for(Request(Kind.BATCHNORM))
        return super().exchange(key, tensor, reduce)

    def join(self) -> None:
        """It follows `Coordinator.join`, which has answered the others."""
        self.check_paths()


class Collective:
    """What `set_custom_all_gather` and `set_custom_reduce_scatter` take, around `run(output, input)`."""

    def __init__(self, run: Callable[[Tensor, Tensor], None]) -> None:
        self._run = run

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._run(output_tensor, input_tensor)
