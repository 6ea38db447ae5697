"""Running a test's function in every rank of a `ddp` job."""

import io
import os
from dataclasses import dataclass

import torch

from balanced.training.group import host_store, joined, local_store
from balanced.training.launch import run_in_children


@dataclass
class _Rank:
    function: object
    devices: list
    port: int
    nccl: bool

    def __call__(self, rank, fail):
        if self.nccl:  # NCCL refuses two ranks on one GPU unless it takes them for two hosts
            os.environ["NCCL_HOSTID"] = f"rank{rank}"
        with joined(local_store(self.port), rank, len(self.devices), self.devices[rank], self.nccl) as world:
            results = world.gather(self.function(self.devices, world))
        torch.save(results, buffer := io.BytesIO())  # a tensor in a pipe would need its sender to stay alive
        return buffer.getvalue()


def in_ranks(function, devices, nccl=False):
    """`function(devices, world)` from each rank."""
    store = host_store()
    saved = run_in_children(_Rank(function, [torch.device(d) for d in devices], store.port, nccl), len(devices))
    return torch.load(io.BytesIO(saved), weights_only=True)
