"""Peak memory per device. Every figure is measured; none is derived from the split."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from balanced.core.devices import DeviceStream, separate_gpus
from balanced.memory.tracker import MemoryTracker
from balanced.utils import torch_internals

Streams = Callable[[], Sequence[DeviceStream]]


class Meter(ABC):
    """Measures the peak bytes of each device."""

    source = "allocator"
    sampled = True  # it sees only what runs inside `watch`, which is slower

    def watch(self) -> AbstractContextManager[Any]:
        """The context in which work is measured."""
        return nullcontext()

    def adopt(self, tensor: Tensor, index: int) -> None:  # noqa: B027 (the allocator has counted it)
        """Count a tensor that was made outside `watch` for the device of that index."""

    @abstractmethod
    def peaks(self) -> list[int]:
        """The highest so far, by device."""


class GpuMeter(Meter):
    """Separate GPUs: the allocator's own peak."""

    sampled = False

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        torch.cuda.init()
        for device in devices:
            torch.cuda.reset_peak_memory_stats(device)

    def peaks(self) -> list[int]:
        return [torch.cuda.max_memory_allocated(device) for device in self._devices]


class StreamMeter(Meter):
    """Virtual devices on GPUs: the allocator's trace names the stream, and so the device, of every block."""

    def __init__(self, devices: Sequence[torch.device], streams: Streams) -> None:
        self._devices, self._streams = devices, streams
        self._peak: Counter[int] = Counter()
        self._adopted: dict[int, int] = {}  # by address: the device of a lasting tensor that the caller's stream made
        torch.cuda.init()

    def adopt(self, tensor: Tensor, index: int) -> None:
        self._adopted[tensor.data_ptr()] = index

    @contextmanager
    def watch(self) -> Iterator[None]:
        events: dict[int, list[dict[str, Any]]] = {}
        for segment in (before := torch.cuda.memory_snapshot()):
            segment["blocks"] = [block for block in segment["blocks"] if block["state"] == "active_allocated"]
        with torch_internals.allocator_trace(events):
            yield
        for device in set(self._devices):
            held = [
                {"action": "alloc", "addr": block["address"], "size": block["requested_size"], "stream": s["stream"]}
                for s in before
                if s["device"] == device.index
                for block in s["blocks"]
            ]
            self._replay(device, held + events[device.index])

    def _replay(self, device: torch.device, events: Iterable[dict[str, Any]]) -> None:
        indices = {x.cuda.cuda_stream: x.index for x in self._streams() if x.device == device and x.cuda is not None}
        first = self._devices.index(device)
        live: Counter[int] = Counter()
        blocks: dict[int, tuple[int, int]] = {}
        for event in events:
            if event["action"] == "alloc":
                owner = indices.get(event["stream"], self._adopted.get(event["addr"], first))
                index, size = blocks[event["addr"]] = owner, event["size"]
                live[index] += size
                self._peak[index] = max(self._peak[index], live[index])
            elif event["action"] == "free_requested" and event["addr"] in blocks:
                index, size = blocks.pop(event["addr"])
                live[index] -= size

    def peaks(self) -> list[int]:
        return [self._peak[i] for i in range(len(self._devices))]


class TensorMeter(Meter):
    """Any list with a CPU in it: live tensor bytes. Scratch memory inside one kernel is not seen."""

    source = "tensors"

    def __init__(self, devices: Sequence[torch.device], resident: Iterable[Tensor]) -> None:
        self._tracker, self._size = MemoryTracker(devices), len(devices)
        for tensor in resident:
            self.adopt(tensor, 0)

    def adopt(self, tensor: Tensor, index: int) -> None:
        self._tracker.adopt(tensor, index)

    def watch(self) -> AbstractContextManager[Any]:
        return self._tracker.counting()

    def peaks(self) -> list[int]:
        return [self._tracker.peak[i] for i in range(self._size)]


def make_meter(devices: Sequence[torch.device], streams: Streams, resident: Iterable[Tensor], allocator: bool) -> Meter:
    """The meter for these devices. `resident` is what device 0 holds already. Without `allocator` it counts tensors."""
    if not allocator:
        return TensorMeter(devices, resident)
    return GpuMeter(devices) if separate_gpus(devices) else StreamMeter(devices, streams)


def card_figures(device: torch.device) -> dict[str, int]:
    """What the allocator has taken from a GPU, and what the driver reports in use by all processes."""
    free, total = torch.cuda.mem_get_info(device)
    return {"reserved": torch.cuda.memory_reserved(device), "used": total - free}


def imbalance(peaks: Sequence[int]) -> float:
    """The highest peak over the mean one."""
    return max(peaks) * len(peaks) / sum(peaks) if any(peaks) else 1.0
