"""Sizes in bytes, as people write them."""

import re

from balanced.utils.errors import SettingError

_UNITS = (
    {"b": 1}
    | {f"{p}b": 1000**i for i, p in enumerate("kmgt", 1)}
    | {f"{p}ib": 1024**i for i, p in enumerate("kmgt", 1)}
)


def parse_bytes(name: str, value: object) -> int:
    """The bytes that the setting `name` stands for: a whole number, or text such as 4GiB."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*([a-z]+)", value.strip().lower()) if isinstance(value, str) else None
    size = int(float(match[1]) * _UNITS.get(match[2], 0)) if match else value
    if isinstance(size, bool) or not isinstance(size, int) or size <= 0:
        raise SettingError(f"{name}={value!r} is not a size: use a number above 0 with a unit, such as 300MiB or 4GiB.")
    return size


def format_bytes(size: float) -> str:
    """A size in binary units, such as 1.50 GiB."""
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if abs(size) >= scale:
            return f"{size / scale:,.{2 if abs(size) < 10 * scale else 1}f} {unit}"
    return f"{size:.0f} B"


def parse_limits(name: str, value: object, devices: int) -> list[int] | None:
    """A size for each device, from one size for all or from a list."""
    if value is None:
        return None
    if not isinstance(value, list | tuple):
        return [parse_bytes(name, value)] * devices
    if len(value) != devices:
        raise SettingError(
            f"{name}={list(value)} has {len(value)} limits for {devices} devices: give one for each, or one for all."
        )
    return [parse_bytes(f"{name}[{i}]", each) for i, each in enumerate(value)]
