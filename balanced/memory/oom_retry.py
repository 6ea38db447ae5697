"""Redoing a step in smaller micro-batches, or with recomputation, when a device runs out of memory."""

import gc
import logging
import re
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError

from balanced.comm.copy import by_dtype
from balanced.comm.world import World
from balanced.core.split import Splitter
from balanced.memory.block_snapshot import WAY_OUT
from balanced.memory.budget import available
from balanced.memory.recompute import Recomputation
from balanced.replication.replicate import saved_buffers
from balanced.replication.sync_batchnorm.layers import normalises
from balanced.utils import torch_internals
from balanced.utils.errors import RunError
from balanced.utils.units import format_bytes

T = TypeVar("T")
log = logging.getLogger("balanced")


class BufferBackup:
    """Copies of the buffers, and `also` of other tensors, that a forward pass may change before it is run again."""

    def __init__(self, modules: Sequence[nn.Module], enabled: bool = True, also: Sequence[Tensor] = ()) -> None:
        self._modules, self._also = modules if enabled else [], also
        self._places: list[tuple[nn.Module, str, Tensor]] = []
        self._kept: list[Tensor] = []

    @torch.no_grad()
    def save(self) -> None:
        """Copy the current values."""
        modules = self._modules
        self._places = [(modules[i], name, getattr(modules[i], name)) for i, name in saved_buffers(modules)]
        live = self._live()
        if [(b.shape, b.dtype) for b in live] != [(b.shape, b.dtype) for b in self._kept]:
            self._kept = [torch.empty_like(buffer) for buffer in live]
        self._copy(self._kept, live)

    @torch.no_grad()
    def restore(self) -> None:
        """Put back the saved values, and any buffer that was replaced."""
        self._copy(self._live(), self._kept)
        for module, name, buffer in self._places:
            if getattr(module, name) is not buffer:  # as after `self.mean = 0.9 * self.mean + ...`
                setattr(module, name, buffer)

    def _live(self) -> list[Tensor]:
        return [t for t in (*(buffer for *_, buffer in self._places), *self._also) if t.layout == torch.strided]

    @staticmethod
    def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
        for group in by_dtype(sources):
            torch_internals.copy_all([targets[i] for i in group], [sources[i] for i in group])


def cannot_fit(
    devices: Sequence[torch.device], when: str = "even with one sample per device", recomputing: bool = False
) -> str:
    """The error message for running out of memory where smaller micro-batches cannot help."""
    figures = [
        f" On {device} the fixed cost is {format_bytes(torch.cuda.memory_allocated(device))} "
        f"and the budget is {format_bytes(available(device))}."
        for device in dict.fromkeys(devices)
        if device.type == "cuda"
    ]
    return (
        f"Out of memory {when}{', and with recomputation' * recomputing}.{''.join(figures)} What would help: bf16 "
        f"precision, shorter inputs, {'activation checkpointing (recompute), ' * (not recomputing)}an optimizer with "
        "less state, more devices to spread that state over, sharded weights (parallel=fsdp), or a smaller model."
    )


class OtherRankOutOfMemoryError(torch.OutOfMemoryError):
    """Raised on the ranks that had memory enough, so that all redo the step."""

    def __str__(self) -> str:
        return "Another rank ran out of memory."


class OomRetry:
    """Holds the splitters of training and evaluation, and adds micro-batches or recomputation as memory needs.

    Micro-batches come first, as they cost less, unless they would change BatchNorm's result.
    """

    def __init__(
        self,
        splitter: Splitter,
        devices: Sequence[torch.device],
        enabled: bool,
        module: nn.Module,
        recomputation: Recomputation,
        world: World,
    ) -> None:
        """`devices` are this process's."""
        self.training = self.evaluation = splitter
        self.enabled, self.recomputation = enabled, recomputation
        self._devices, self._module, self._world, self._warned = devices, module, world, False

    def run(self, attempt: Callable[[Splitter], T], undo: Callable[[], None], size: int, *, training: bool) -> T:
        """`attempt` a batch of `size` until it fits. `undo` drops what a failed attempt left behind."""
        first = splitter = self.training.for_batch(size) if training else self.evaluation
        recomputed = self.recomputation.devices
        while True:
            try:
                result = attempt(splitter)
                break
            except torch.OutOfMemoryError as error:
                if not self.enabled:
                    raise
                full = self._full_devices(error)
                traceback.clear_frames(error.__traceback__)  # they hold the activations
            except CheckpointError as error:
                if not self.recomputation.devices:
                    raise
                raise RunError(f"A block did not do the same when it was recomputed. {WAY_OUT}.") from error
            undo()
            gc.collect()
            torch.cuda.empty_cache()
            largest = max(splitter.shares(size))
            if training and self._recompute(full, one_row=splitter.accumulate >= largest):
                splitter = first
            elif splitter.accumulate >= largest:
                raise RunError(cannot_fit(self._devices, recomputing=training and bool(self.recomputation.devices)))
            else:
                splitter = replace(splitter, accumulate=min(2 * splitter.accumulate, largest))
        if more := self.recomputation.devices - recomputed:
            log.warning("Out of memory in training: from now on, %s.", self.recomputation.describe(more))
        if splitter is not first and not self.keep(splitter.accumulate, size, training=training) and not self._warned:
            self._warned = True
            log.warning("Out of memory in training: redid a short batch in %d micro-batches.", splitter.accumulate)
        return result

    def _full_devices(self, error: Exception) -> set[int]:
        """Those of this process's devices that may have run out, by their index in the run."""
        if isinstance(error, OtherRankOutOfMemoryError):
            return set()
        gpu = re.search(r"GPU (\d+) has", str(error))
        named = [i for i, device in enumerate(self._devices) if gpu and device == torch.device("cuda", int(gpu[1]))]
        return {self._world.rank + i for i in named or range(len(self._devices))}

    def _recompute(self, full: set[int], one_row: bool) -> bool:
        """Switch recomputation on for more devices, if it is their turn. All ranks decide alike."""
        recomputation = self.recomputation
        if not ((one_row or normalises(self._module)) and recomputation.optional):
            return False
        more = set[int]().union(*self._world.gather(full)) - recomputation.devices
        if one_row and not more:  # the others may share its GPU
            more = set(range(self.training.devices)) - recomputation.devices
        recomputation.devices |= more
        return bool(more)

    def keep(self, count: int, size: int = 0, *, training: bool) -> bool:
        """Use `count` micro-batches from now on, as a batch of `size` needed. False if that is no more than before."""
        if count <= (self.training if training else self.evaluation).accumulate:
            return False
        if training:
            self.training = replace(self.training, accumulate=count, fitted=size)
        else:
            self.evaluation = replace(self.evaluation, accumulate=count)
        log.warning(
            "Out of memory in %s: redid the batch in %d micro-batches, and will keep to that.%s",
            "training" if training else "evaluation",
            count,
            " BatchNorm now sees one micro-batch at a time." if training and normalises(self._module) else "",
        )
        return True
