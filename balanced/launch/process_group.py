"""Joining the ranks of a run into torch's process groups."""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from balanced.comm.world import World
from balanced.core.devices import separate_gpus
from balanced.launch.spawn import Fail, run_in_children
from balanced.utils.errors import RunError

RankTarget = Callable[[World, Fail], Any]
LOOPBACK = "127.0.0.1"
# The watchdog ends stalls. torch's own timeout would blame whichever rank happened to be waiting.
_TIMEOUT = timedelta(days=7)
_START_UP = timedelta(minutes=10)


def _tcp_store(port: int, **options: Any) -> Any:
    return dist.TCPStore(LOOPBACK, port, use_libuv=sys.platform != "win32", **options)  # its Windows builds have none


def host_store() -> Any:
    """A store that listens on loopback only. Left to itself, TCPStore listens on every interface."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
        return _tcp_store(port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def local_store(port: int) -> Any:
    """The store of `host_store`, for a rank on the same machine. The ranks talk over loopback too."""
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    return _tcp_store(port, is_master=False, timeout=_START_UP)


def _await_all(store: Any, rank: int, size: int) -> None:
    """No watchdog runs yet, and torch would wait for all of `_TIMEOUT` for a rank that hangs as it starts."""
    store.set(f"started/{rank}", "")
    end = time.monotonic() + _START_UP.total_seconds()
    while not store.check([f"started/{other}" for other in range(size)]):
        if time.monotonic() > end and (late := [str(r) for r in range(size) if not store.check([f"started/{r}"])]):
            raise RunError(
                f"Rank {', '.join(late)} has not started after {_START_UP.total_seconds():g} s: its process is "
                "frozen, or stuck in an import or in the GPU driver. Try `balanced doctor`."
            )
        time.sleep(0.01)


@contextmanager
def joined(store: Any, rank: int, size: int, device: torch.device, nccl: bool) -> Iterator[World]:
    """Initialise this rank's process group, with a gloo group beside it for the host's messages."""
    if device.type == "cuda":
        torch.cuda.set_device(device)  # before anything else, or the rank would take memory on GPU 0
    _await_all(store, rank, size)
    backend = "nccl" if nccl and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    yield World(rank, size, dist.new_group(backend="gloo", timeout=_TIMEOUT), store)
    dist.destroy_process_group()  # not after a failure: it could wait for the other ranks


def _local_rank(target: RankTarget, devices: list[torch.device], nccl: bool, port: int, rank: int, fail: Fail) -> Any:
    with joined(local_store(port), rank, len(devices), devices[rank], nccl) as world:
        return target(world, fail)


def run_in_ranks(
    target: RankTarget, devices: list[torch.device], nccl: bool | None = None, stop: Callable[[], bool] = lambda: False
) -> Any:
    """Rank 0's result of `target`, run in a process for each of `devices`. By default separate GPUs use NCCL."""
    store, nccl = host_store(), separate_gpus(devices) if nccl is None else nccl
    return run_in_children(partial(_local_rank, target, devices, nccl, store.port), len(devices), stop)
