"""Copies of tensors: whole states on the CPU, and small samples of large tensors."""

from typing import Any

import torch
from torch import Tensor, nn

from balanced.utils import pytree


def to_cpu(value: Any, copy: bool = False) -> Any:
    """A nested value with its tensors detached and on the CPU. With `copy`, it shares no memory with the original."""
    moved: dict[Any, Tensor] = {}

    def move(t: Tensor) -> Tensor:
        dense = type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided and t.numel()
        key = (t.device, t.data_ptr(), t.shape, t.stride(), t.dtype) if dense else id(t)  # tied weights stay one tensor
        if key not in moved:
            moved[key] = t.detach().to("cpu", copy=copy)
        return moved[key]

    return pytree.map_tensors(move, value)


def corner(tensor: Tensor, side: int = 16) -> Tensor:
    """A copy of the first `side` values on each axis. The default is too small to show in a tiny model's peak."""
    return tensor.detach()[(slice(side),) * tensor.dim()].clone()
