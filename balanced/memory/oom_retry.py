"""Redoing a step in smaller micro-batches when a device runs out of memory."""

import gc
import logging
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor, nn

from balanced.comm.copy import by_dtype
from balanced.core.split import Splitter
from balanced.memory.budget import available
from balanced.replication.replicate import saved_buffers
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


def cannot_fit(devices: Sequence[torch.device], when: str = "even with one sample per device") -> str:
    """The error message for running out of memory where smaller micro-batches cannot help."""
    figures = [
        f" On {device} the fixed cost is {format_bytes(torch.cuda.memory_allocated(device))} "
        f"and the budget is {format_bytes(available(device))}."
        for device in dict.fromkeys(devices)
        if device.type == "cuda"
    ]
    return (
        f"Out of memory {when}.{''.join(figures)} What would help: bf16 precision, shorter inputs, activation "
        "checkpointing, an optimizer with less state, more devices to spread that state over, or a smaller model."
    )


class OomRetry:
    """Holds the splitters of training and evaluation, and raises their micro-batch counts as needed."""

    def __init__(self, splitter: Splitter, devices: Sequence[torch.device], enabled: bool, batchnorm: bool) -> None:
        self.training = self.evaluation = splitter
        self.enabled = enabled
        self._devices, self._batchnorm, self._warned = devices, batchnorm, False

    def run(self, attempt: Callable[[Splitter], T], undo: Callable[[], None], size: int, *, training: bool) -> T:
        """`attempt` a batch of `size` until it fits. `undo` drops what a failed attempt left behind."""
        first = splitter = self.training.for_batch(size) if training else self.evaluation
        while True:
            try:
                result = attempt(splitter)
                break
            except torch.OutOfMemoryError as error:
                if not self.enabled:
                    raise
                traceback.clear_frames(error.__traceback__)  # they hold the activations
            undo()
            gc.collect()
            torch.cuda.empty_cache()
            largest = max(splitter.shares(size))
            if splitter.accumulate >= largest:
                raise RunError(cannot_fit(self._devices))
            splitter = replace(splitter, accumulate=min(2 * splitter.accumulate, largest))
        if splitter is not first and not self.keep(splitter.accumulate, size, training=training) and not self._warned:
            self._warned = True
            log.warning("Out of memory in training: redid a short batch in %d micro-batches.", splitter.accumulate)
        return result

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
            " BatchNorm now sees one micro-batch at a time." if training and self._batchnorm else "",
        )
        return True
