"""What an optimizer's state and its step cost, measured on small stand-ins for the weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from balanced.memory.tracker import MemoryTracker
from balanced.optim.partition import assign, can_cut, make_layer_groups
from balanced.optim.update import fuse, needs_closure, optimizer_like
from balanced.utils import pytree
from balanced.utils.tensors import corner


@dataclass(frozen=True)
class StateCost:
    """The memory of an optimizer's state and of its step."""

    total: float  # bytes of state
    scratch: float  # extra bytes in a step, per byte of state
    spike_factor: float = 0.0  # extra bytes in a step, per byte of the tensor being stepped
    sizes: tuple[int, ...] = ()  # bytes of the trained tensors
    divisible: bool = True
    overlap: float = 0.0  # more, per byte of the tensor before, whose scratch a loop may still hold
    # For each trained tensor, its elements and whether it can be cut. Empty if all can.
    forms: tuple[tuple[int, bool], ...] = ()

    @property
    def spike(self) -> float:
        """The step's extra bytes on a device that steps every tensor."""
        return self.spike_of(self.sizes)

    def spike_of(self, sizes: Sequence[float]) -> float:
        """The step's extra bytes on a device that steps tensors of these sizes."""
        return max((self.spike_factor * size + self.overlap * last for last, size in pairwise([0, *sizes])), default=0)

    def owned(self, state_split: Sequence[int], apart: bool) -> list[list[float]]:
        """For each device, the bytes of every part of the weights that the sharded optimizer gives it."""
        counts, cut = zip(*self.forms or ((size, True) for size in self.sizes), strict=True)
        parts: list[list[float]] = [[] for _ in state_split]
        for part in assign(counts, cut, state_split, make_layer_groups(self.sizes, len(state_split)) if apart else ()):
            fraction = 1 if part.span is None else (part.span.stop - part.span.start) / counts[part.tensor]
            parts[part.owner].append(fraction * self.sizes[part.tensor])
        return parts


@torch.no_grad()
def measure_state(
    template: Optimizer, modules: Sequence[nn.Module] = (), device: torch.device | None = None
) -> StateCost:
    """Step a small copy of `template`. `modules` are those of its weights, and `device` is theirs by default."""
    pairs = [(weight, group) for group in template.param_groups for weight in group["params"] if weight.requires_grad]
    total = sum(weight.nbytes for weight, _ in pairs)
    if not total:
        return StateCost(0, 0)
    largest, group = max(pairs, key=lambda pair: pair[0].nbytes)
    if needs_closure(template):  # L-BFGS: two vectors for each step of history
        return StateCost(total * (2 * group.get("history_size", 0) + 2), 0, 4, (total,), divisible=False)

    device = device or largest.device

    def small(tensor: Tensor) -> Tensor:
        return corner(tensor).to(device if tensor.dim() else tensor.device)

    def step(count: int) -> tuple[float, float]:
        weights = [nn.Parameter(corner(largest).to(device)) for _ in range(count)]
        optimizer = optimizer_like(template, [{**group, "params": weights}])
        fuse(optimizer)
        for weight in weights:
            ones = torch.ones_like(weight)
            weight.grad = ones.to_sparse(1) if isinstance(template, torch.optim.SparseAdam) else ones
            optimizer.state[weight] = pytree.map_tensors(small, dict(template.state.get(largest, {})))
        optimizer.step()
        tracker = MemoryTracker([device])
        state = [tensor for tensor in pytree.tensors(list(optimizer.state.values())) if tensor.dim()]
        for tensor in [*state, *weights, *(weight.grad for weight in weights if weight.grad is not None)]:
            tracker.adopt(tensor, 0)
        with tracker.counting():
            optimizer.step()
        unit = weights[0].nbytes
        return sum(tensor.nbytes for tensor in state) / unit / count, (tracker.peak[0] - tracker.live[0]) / unit

    (ratio, one), (_, two), (_, four) = step(1), step(2), step(4)
    per_tensor, trained = max(four - two, 0) / 2, [weight for weight, _ in pairs]
    sizes, cut = tuple(weight.nbytes for weight in trained), can_cut(template, trained, modules)
    forms = () if all(cut) else tuple(zip(map(Tensor.numel, trained), cut, strict=True))
    spike, overlap = max(one - per_tensor, 0), max(two - one - per_tensor, 0)
    return StateCost(ratio * total, per_tensor / ratio if ratio else 0, spike, sizes, overlap=overlap, forms=forms)
