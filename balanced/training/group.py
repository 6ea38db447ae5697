"""Joining the ranks of a run into torch's process groups."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from balanced.world import World

LOOPBACK = "127.0.0.1"
# The watchdog ends stalls. torch's own timeout would blame whichever rank happened to be waiting.
_PATIENCE = timedelta(days=7)
_START_UP = timedelta(minutes=10)


def host_store() -> Any:
    """A store that listens on loopback only. Left to itself, TCPStore listens on every interface."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
        return dist.TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def local_store(port: int) -> Any:
    """The store of `host_store`, for a rank on the same machine. The ranks talk over loopback too."""
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    return dist.TCPStore(LOOPBACK, port, is_master=False, timeout=_START_UP)


@contextmanager
def joined(store: Any, rank: int, size: int, device: torch.device, nccl: bool) -> Iterator[World]:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # before anything else, or the rank would take memory on GPU 0
    backend = "nccl" if nccl and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    yield World(rank, size, dist.new_group(backend="gloo", timeout=_PATIENCE), store)
    dist.destroy_process_group()  # not after a failure: it could wait for the other ranks
