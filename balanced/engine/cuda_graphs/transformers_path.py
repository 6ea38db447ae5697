"""Making transformers run the same code in eager passes and in captures.

Eagerly it reads an attention mask on the host, and drops one that hides nothing. In a capture it cannot, and keeps
the mask. Attention then takes another kernel, which rounds differently and draws other dropout masks.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

_thread = threading.local()


class _Answer:
    """Stands in for transformers' question whether the stream is capturing."""

    def __init__(self, truth: Callable[[], bool]) -> None:
        self._truth = truth

    def __call__(self) -> bool:
        told: bool | None = getattr(_thread, "capturing", None)
        return self._truth() if told is None else told


@contextmanager
def transformers_told(capturing: bool) -> Iterator[None]:
    """In this thread transformers takes its path for captures, or else its eager one, whether or not there is one."""
    names = getattr(sys.modules.get("transformers.utils.import_utils"), "__dict__", {})
    if (ask := names.get("is_cuda_stream_capturing")) and not isinstance(ask, _Answer):
        names["is_cuda_stream_capturing"] = _Answer(ask)
    _thread.capturing = capturing
    try:
        yield
    finally:
        _thread.capturing = None


def skipped_in_captures(frame: FrameType) -> bool:
    """Whether this function is one of transformers' that asks about a capture before it reads a tensor."""
    return str(frame.f_globals.get("__name__")).startswith("transformers.") and "is_tracing" in frame.f_code.co_names
