"""Running a test's function in every rank of a `ddp` job."""

import io
import os
from functools import partial

import torch

from balanced.launch.process_group import run_in_ranks


def _rank(function, devices, nccl, world, fail):
    if nccl:  # NCCL refuses two ranks on one GPU unless it takes them for two hosts. It starts at its first collective
        os.environ["NCCL_HOSTID"] = f"rank{world.rank}"
    results = world.gather(function(devices, world))
    torch.save(results, buffer := io.BytesIO())  # a tensor in a pipe would need its sender to stay alive
    return buffer.getvalue()


def in_ranks(function, devices, nccl=False):
    """`function(devices, world)` from each rank."""
    devices = [torch.device(device) for device in devices]
    saved = run_in_ranks(partial(_rank, function, devices, nccl), devices, nccl)
    return torch.load(io.BytesIO(saved), weights_only=True)
