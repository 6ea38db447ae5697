"""Device lists, and the stream on which each entry of a list runs its work."""

import platform
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from balanced.utils import torch_internals
from balanced.utils.errors import SettingError, whole_number

CPU = torch.device("cpu")
DeviceLike = int | str | torch.device
_VIRTUAL_BY_DEFAULT = 4
_scope = threading.local()


def all_gpus() -> list[torch.device]:
    """Every GPU that torch sees."""
    return [torch.device("cuda", i) for i in range(torch.cuda.device_count())]


def parse_device(entry: Any, setting: str) -> torch.device:
    """One entry of a device list. `setting` is the whole setting, as the user wrote it."""
    if isinstance(entry, str) and entry.isdecimal():
        entry = int(entry)
    try:
        device = torch.device(f"cuda:{entry}" if isinstance(entry, int) else entry)
    except (RuntimeError, TypeError):
        raise SettingError(f"{setting}: {entry!r} is not a device. Use a GPU index, cuda:N or cpu.") from None
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        try:
            torch.zeros(1, device=device).tolist()
        except Exception:
            raise SettingError(f"{setting}: {device} cannot be used here. Use a GPU index, cuda:N or cpu.") from None
        return device
    count = torch.cuda.device_count()
    if not 0 <= (device.index or 0) < count:
        way_out = f"Use indices below {count}" if count else "Use cpu entries"
        raise SettingError(
            f"{setting}: GPU {entry} does not exist; torch sees {count} GPU(s). "
            f"{way_out}, and repeat an entry for virtual devices."
        )
    return torch.device("cuda", device.index or 0)


def resolve_devices(spec: object, name: str = "devices") -> list[torch.device]:
    """The devices that `auto`, a count or a list stands for."""
    if isinstance(spec, Iterable) and not isinstance(spec, str):
        entries = list(spec)
        if not entries:
            raise SettingError(f"{name}=[] names no device: use auto, a count, or a list such as [0,1].")
        return [parse_device(entry, f"{name}={entries}") for entry in entries]
    gpus = all_gpus()
    if spec is None or spec == "auto":
        count = len(gpus) if len(gpus) > 1 else _VIRTUAL_BY_DEFAULT
    else:
        count = whole_number(name, spec, 1, ", auto, or a list such as [0,1] or [cuda:0,cpu]")
    if len(gpus) < 2:
        return (gpus or [CPU]) * count
    if count > len(gpus):
        raise SettingError(
            f"{name}={count}, but torch sees {len(gpus)} GPUs: ask for fewer, "
            "or repeat entries for virtual devices, as in [0,0,1,1]."
        )
    return gpus[:count]


def hardware_name(device: torch.device) -> str:
    """The card's model, or the kind of processor."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} ({platform.machine()})"


@cache
def require_kernels(device: torch.device) -> None:
    """Refuse a GPU that this build of torch has no code for, by running some."""
    if device.type != "cuda":
        return
    try:
        torch.ones(1, device=device)
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        major, minor = torch.cuda.get_device_capability(device)
        raise SettingError(
            f"torch {torch.__version__} has no kernels for {device} ({hardware_name(device)}, sm_{major}{minor}), only "
            f"for {', '.join(torch.cuda.get_arch_list())}. Leave that GPU out, or install a build that has them: for "
            "cards up to the V100, the one for CUDA 12.6 (+cu126). ./run takes it as TORCH=."
        ) from None


def emulated_bf16(devices: Iterable[torch.device], setting: str) -> str | None:
    """What to tell a user who trains in bf16, if a GPU is older than Ampere. `setting` is the name of the precision."""
    for device in devices:
        if device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0):
            return (
                f"{setting}=bf16 is slow on {device} ({hardware_name(device)}), which has no bf16 arithmetic: "
                f"use {setting}=fp16."
            )
    return None


def current_gpu(device: torch.device) -> AbstractContextManager[Any]:
    """Inside, `.cuda()` and torch's helper threads use `device`, if it is a GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def is_virtual(devices: Sequence[torch.device]) -> bool:
    """Whether any device is listed twice, so that entries share hardware."""
    return len(set(devices)) < len(devices)


def separate_gpus(devices: Sequence[torch.device]) -> bool:
    """Whether each entry is a GPU of its own."""
    return all(d.type == "cuda" for d in devices) and not is_virtual(devices)


@dataclass(frozen=True, eq=False)
class DeviceStream:
    """One entry of a device list. On a GPU its stream tells it from other entries on the same card."""

    index: int
    device: torch.device
    cuda: torch.cuda.Stream | None = None

    def __str__(self) -> str:
        return f"device {self.index} ({self.device})"

    def scope(self) -> AbstractContextManager[None]:
        """Work done inside is queued on this stream, and its memory counts as this entry's."""
        return _Scope(self)

    def apart_from(self, other: "DeviceStream") -> bool:
        """Whether the two are on different hardware, so that neither can read the other's memory."""
        return self.device != other.device

    def load(self, tensor: Tensor) -> Tensor:
        """This entry's own copy of `tensor`. Call it inside `scope`."""
        return tensor.to(self.device, non_blocking=self.device.type == "cuda", copy=True)


class _Scope:
    """A class and not a generator, which costs more: a step may enter hundreds."""

    __slots__ = "_back", "_outer", "_stream"

    def __init__(self, stream: DeviceStream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._outer, cuda = active_stream(), self._stream.cuda
        self._back = None if cuda is None else torch_internals.switch_stream(cuda)
        _scope.stream = self._stream

    def __exit__(self, *_: object) -> None:
        _scope.stream = self._outer
        if self._back:
            self._back()


def active_stream() -> DeviceStream | None:
    """The entry in whose `scope` this thread is."""
    return getattr(_scope, "stream", None)


def caller_stream(index: int, device: torch.device) -> DeviceStream:
    """An entry on the CUDA stream that the caller is using."""
    return DeviceStream(index, device, torch.cuda.current_stream(device) if device.type == "cuda" else None)


def make_streams(devices: Sequence[torch.device], *, own_streams: bool) -> list[DeviceStream]:
    """A `DeviceStream` for each entry. Without `own_streams`, the first of each GPU is on the caller's CUDA stream."""
    for device in devices:
        require_kernels(device)
    return [
        DeviceStream(i, device, torch.cuda.Stream(device))
        if device.type == "cuda" and (own_streams or device in devices[:i])
        else caller_stream(i, device)
        for i, device in enumerate(devices)
    ]


def side_stream(stream: DeviceStream) -> DeviceStream:
    """A second stream of the same entry, with a higher priority, for short work that must not queue behind its own."""
    return replace(stream, cuda=None if stream.cuda is None else torch.cuda.Stream(stream.device, priority=-1))


def _side_cuda_streams(streams: Iterable[DeviceStream]) -> Iterator[tuple[torch.cuda.Stream, list[torch.cuda.Stream]]]:
    by_gpu: dict[torch.device, list[torch.cuda.Stream]] = {}
    for stream in streams:
        if stream.cuda is not None:
            by_gpu.setdefault(stream.device, []).append(stream.cuda)
    for device, cuda_streams in by_gpu.items():
        current = torch.cuda.current_stream(device)
        if others := [cuda_stream for cuda_stream in cuda_streams if cuda_stream != current]:
            yield current, others


def fork(streams: Iterable[DeviceStream]) -> None:
    """Make each of `streams` wait for the current CUDA stream of its GPU. The host does not wait."""
    for current, others in _side_cuda_streams(streams):
        event = current.record_event()
        for cuda_stream in others:
            cuda_stream.wait_event(event)


def join(streams: Iterable[DeviceStream]) -> None:
    """Make the current CUDA stream of each GPU wait for `streams`. The host does not wait."""
    for current, others in _side_cuda_streams(streams):
        for cuda_stream in others:
            current.wait_stream(cuda_stream)


def barrier(streams: Sequence[DeviceStream]) -> None:
    """Make the streams of each GPU wait for each other. Between GPUs, torch's copies order themselves."""
    join(streams)
    fork(streams)


def synchronize(devices: Iterable[torch.device]) -> None:
    """Make the host wait for all work on these devices."""
    for device in set(devices):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
