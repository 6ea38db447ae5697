"""Errors that a user can mend without reading a traceback."""

import traceback
from typing import Any


class RunError(RuntimeError):
    """A run cannot go on. The message is the whole story."""


class GraphError(RunError):
    """The model cannot be replayed as a CUDA graph."""


class SampleError(RunError):
    """A sample cannot be loaded or collated. The message names its dataset and its index."""


class SplitError(ValueError):
    """A batch cannot be divided among devices as it is given."""


class SettingError(ValueError):
    """A setting is wrong. The message names it, its value and the way out."""


def explain(error: BaseException, rank: int | None = None) -> str:
    """The text to show for an error: the message of our own, and the traceback of any other."""
    if isinstance(error, RunError | SettingError):
        return str(error)
    start = "The run failed" if rank is None else f"Rank {rank} failed"
    return f"{start}:\n{''.join(traceback.format_exception(error)).rstrip()}"


def first_line(error: BaseException) -> str:
    """The first line of an error's message."""
    return str(error).strip().partition("\n")[0]


def whole_number(name: str, value: Any, least: int, also: str = "") -> int:
    """Return `value` if it is an integer of at least `least`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise SettingError(f"{name}={value!r} is not valid: use a whole number of {least} or more{also}.")
    return int(value)


def one_of(name: str, value: Any, options: tuple[Any, ...]) -> None:
    """Refuse a setting whose value is none of `options`."""
    if value not in options:
        raise SettingError(f"{name}={value!r} is not valid: use one of {', '.join(map(str, options))}.")


class ReplicaWarning(UserWarning):
    """Something that the model does makes its replicas train differently from one device."""


class DeviceError(SettingError, RuntimeError):
    """A module is on the wrong device. torch raises a RuntimeError for that."""
