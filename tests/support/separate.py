"""Virtual devices that the product takes for separate ones, so that the code for those runs without two GPUs."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from benchmarks import links


@contextmanager
def as_if_separate():
    """Packed copies, a thread for each device, the allocator's own peaks, torch's DataParallel, and NCCL."""
    with ExitStack() as stack:
        stack.enter_context(links.threads())
        for module in "core.devices", "training.layout", "planning.replan":
            stack.enter_context(mock.patch(f"balanced.{module}.is_virtual", lambda devices: False))
        yield
