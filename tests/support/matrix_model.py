"""The model of `test_matrix.py`, in a module that a rank imports quickly."""

import os
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

COMPILE = torch.compile


class Net(nn.Sequential):
    graph_safe = True

    def __init__(self, batchnorm):
        middle = nn.BatchNorm1d(16) if batchnorm else nn.Identity()
        super().__init__(nn.Linear(6, 16), nn.Tanh(), middle, nn.Linear(16, 3))
        generator = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.4, generator=generator)


def build(batchnorm, proof):
    """Every rank calls this, so it also prepares the rank's process. `proof` appears once something is compiled."""

    def noting(graph, inputs):
        Path(proof).touch()
        on_gpu = any(getattr(x, "is_cuda", False) for x in inputs)  # generating C++ takes too long
        return torch._dynamo.lookup_backend("inductor" if on_gpu else "aot_eager")(graph, inputs)

    torch.compile = partial(COMPILE, backend=noting)
    if dist.is_initialized():  # NCCL refuses two ranks on one GPU unless it takes them for two hosts
        os.environ["NCCL_HOSTID"] = f"rank{dist.get_rank()}"
    return Net(batchnorm)
