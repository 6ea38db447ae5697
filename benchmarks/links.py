"""Stand-ins, on one card, for the links between separate GPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

from balanced.comm import buckets
from balanced.core.devices import DeviceStream
from balanced.engine import replica_set
from balanced.replication import parallel_apply

_LARGEST = 2**27  # bytes, of any workload's buckets


@contextmanager
def packed() -> Iterator[None]:
    """Virtual devices send packed copies, as separate GPUs must."""
    with mock.patch.object(DeviceStream, "apart_from", lambda a, b: a is not b):
        yield


@contextmanager
def pcie() -> Iterator[None]:
    """A copy within one card first goes to the host, over that card's real link, which all its devices share."""
    host, carry = torch.empty(_LARGEST, dtype=torch.uint8, pin_memory=True), buckets.carry

    def slowly(sent: Tensor, arrived: Tensor) -> None:
        if sent.device == arrived.device:
            host[: sent.nbytes].copy_(sent.view(torch.uint8), non_blocking=True)
        carry(sent, arrived)

    with packed(), mock.patch.object(buckets, "carry", slowly):
        yield


@contextmanager
def pcie_after_backward() -> Iterator[None]:
    """The same with one layer group, so that nothing is sent before the backward passes have ended."""
    with pcie(), mock.patch.object(replica_set, "make_layer_groups", lambda sizes, _: [0] * len(sizes)):
        yield


@contextmanager
def threads() -> Iterator[None]:
    """Packed copies, and replicas that all run at once in threads, where virtual devices take turns."""
    with packed(), mock.patch.object(parallel_apply, "_hardware", lambda stream: stream):
        yield
