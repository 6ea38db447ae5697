"""How much memory each device may use."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from balanced.utils.errors import SettingError
from balanced.utils.units import format_bytes

FROM_FREE_MEMORY = "The budget from free memory"  # what a refusal names where no limit was set
# For fragmentation, and for libraries that allocate past torch.
_MARGIN, _LEAST_MARGIN = 0.08, 256 * 2**20
_UNKNOWN_HOST = 8 * 2**30


def _host_memory() -> int:
    with suppress(OSError, TypeError):
        return 1024 * int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1])  # type: ignore[index]
    with suppress(AttributeError, ValueError, OSError):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return _UNKNOWN_HOST


def free_and_cap(device: torch.device) -> tuple[int, int]:
    """What other programs leave of `device`, and the most that the allocator lets one process take."""
    if device.type != "cuda":
        return (free := _host_memory()), free
    free, total = torch.cuda.mem_get_info(device)
    cap = math.ceil(total * torch.cuda.get_per_process_memory_fraction(device))
    return free + torch.cuda.memory_reserved(device), cap


def available(device: torch.device) -> int:
    """What this process could hold on `device`, including what it holds now. Other programs' memory is not."""
    return min(free_and_cap(device))


def less_margin(size: float) -> int:
    """The budget that `size` free bytes allow."""
    return int(size - min(max(_MARGIN * size, _LEAST_MARGIN), size / 4))


def budgets(free: Sequence[int], limits: Sequence[int] | None, setting: str) -> list[int]:
    """Each device's budget: its limit, which `setting` names, or else what its `free` bytes allow."""
    if limits is None:
        return [less_margin(size) for size in free]
    for index, (limit, size) in enumerate(zip(limits, free, strict=True)):
        if limit > size:
            raise SettingError(
                f"{setting} gives device {index} {format_bytes(limit)}, but it has only {format_bytes(size)} free: "
                "lower the limit, or leave it out."
            )
    return list(limits)


def free_parts(devices: Sequence[torch.device]) -> list[int]:
    """Each device's available bytes. Virtual devices divide their hardware's evenly."""
    sizes = {device: available(device) for device in set(devices)}
    return [sizes[device] // devices.count(device) for device in devices]
