"""What an optimizer's state and its step cost, measured on small stand-ins for the weights."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from balanced import tree
from balanced.memory.tensors import TensorCount
from balanced.update import fuse, needs_closure, optimizer_like

_SIDE = 16  # small enough not to show in the peak of a tiny model


@dataclass(frozen=True)
class StateCost:
    total: float  # bytes of state
    scratch: float  # extra bytes in a step, per byte of state
    spike_factor: float = 0.0  # extra bytes in a step, per byte of the largest tensor
    sizes: tuple[int, ...] = ()  # bytes of the trained tensors
    divisible: bool = True

    @property
    def spike(self) -> float:
        return self.spike_factor * max(self.sizes, default=0)


def corner(tensor: Tensor) -> Tensor:
    return tensor.detach()[tuple(slice(_SIDE) for _ in tensor.shape)].clone()


@torch.no_grad()
def measure_state(template: Optimizer) -> StateCost:
    """`template` is not stepped."""
    pairs = [(weight, group) for group in template.param_groups for weight in group["params"] if weight.requires_grad]
    total = sum(weight.nbytes for weight, _ in pairs)
    if not total:
        return StateCost(0, 0)
    largest, group = max(pairs, key=lambda pair: pair[0].nbytes)
    if needs_closure(template):  # L-BFGS: two vectors for each step of history
        return StateCost(total * (2 * group.get("history_size", 0) + 2), 0, 4, (total,), divisible=False)

    def step(count: int) -> tuple[float, float]:
        weights = [nn.Parameter(corner(largest)) for _ in range(count)]
        optimizer = optimizer_like(template, [{**group, "params": weights}])
        fuse(optimizer)
        for weight in weights:
            ones = torch.ones_like(weight)
            weight.grad = ones.to_sparse(1) if isinstance(template, torch.optim.SparseAdam) else ones
            optimizer.state[weight] = tree.map_tensors(corner, dict(template.state.get(largest, {})))
        optimizer.step()
        counter = TensorCount([largest.device])
        state = [tensor for tensor in tree.tensors(list(optimizer.state.values())) if tensor.dim()]
        for tensor in [*state, *weights, *(weight.grad for weight in weights if weight.grad is not None)]:
            counter.adopt(tensor, 0)
        with counter.counting():
            optimizer.step()
        unit = weights[0].nbytes
        return sum(tensor.nbytes for tensor in state) / unit / count, (counter.peak[0] - counter.live[0]) / unit

    (ratio, one), (_, two), (_, four) = step(1), step(2), step(4)
    per_tensor, sizes = max(four - two, 0) / 2, tuple(weight.nbytes for weight, _ in pairs)
    return StateCost(ratio * total, per_tensor / ratio if ratio else 0, max(one - per_tensor, 0), sizes)
