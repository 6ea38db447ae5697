"""Which device sums, steps and holds the optimizer state of which part of the parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor, nn, optim

from balanced.comm.buckets import LEAST_BUCKET, bucket_bytes
from balanced.core.split import proportional
from balanced.optim.update import sparse_weights

# These treat each element alone, so a tensor can be cut between two devices. Subclasses may not.
_ELEMENTWISE = {optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD}
_ELEMENTWISE |= {optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD}
_ALIGN = 8  # elements; vectorised kernels want aligned slices


@dataclass(frozen=True)
class Part:
    """A parameter, or a slice of one, with the index of the device that owns it."""

    tensor: int
    owner: int
    span: slice | None  # of the flattened tensor; None for all of it


def can_cut(optimizer: optim.Optimizer, params: Sequence[Tensor], modules: Sequence[nn.Module]) -> list[bool]:
    """For each parameter, whether its elements may have different owners."""
    sparse, elementwise = sparse_weights(modules), type(optimizer) in _ELEMENTWISE
    return [elementwise and p.requires_grad and p.is_contiguous() and id(p) not in sparse for p in params]


def assign(
    sizes: Sequence[int],
    divisible: Sequence[bool],
    state_split: Sequence[int],
    layer_groups: Sequence[int] = (),
    positions: Sequence[int] = (),
) -> list[Part]:
    """Give each device elements in proportion to `state_split`. Only `divisible` tensors may be cut.

    Every layer group is shared out among all, so that its gradients travel over all links and not into one. A
    device's parts of a group are neighbours by their `positions` in the model, and so in a flat buffer.
    """
    left = proportional(sum(sizes), state_split)
    owners = [i for i, weight in enumerate(state_split) if weight]
    parts = []
    for tensor in sorted((i for i, ok in enumerate(divisible) if not ok), key=lambda i: -sizes[i]):
        owner = max(owners, key=left.__getitem__)
        left[owner] -= sizes[tensor]
        parts.append(Part(tensor, owner, None))
    shares, layer_groups = [max(count, 0) for count in left], layer_groups or [0] * len(sizes)
    in_order = sorted(range(len(sizes)), key=positions.__getitem__ if positions else None)
    for layer_group in set(layer_groups):
        own = {i: sizes[i] for i in in_order if divisible[i] and layer_groups[i] == layer_group}
        parts += _in_a_row(own, owners[:], proportional(sum(own.values()), shares if any(shares) else state_split))
    return sorted(parts, key=lambda part: part.tensor)


def _in_a_row(sizes: dict[int, int], owners: list[int], left: list[int]) -> Iterator[Part]:
    """Each owner in turn takes what is `left` for it."""
    for tensor, size in sizes.items():
        start = 0
        while True:
            while len(owners) > 1 and left[owners[0]] <= 0:
                owners.pop(0)
            owner = owners[0]
            stop = size if len(owners) == 1 else min(size, start + left[owner] + -left[owner] % _ALIGN)
            yield Part(tensor, owner, None if stop - start == size else slice(start, stop))
            left[owner] -= stop - start
            if (start := stop) == size:
                break


def make_layer_groups(sizes: Sequence[int], devices: int) -> list[int]:
    """Each weight's layer group, from its bytes: consecutive weights whose gradients are sent together.

    More groups mean more buckets, so there are few, and one for a small model.
    """
    total = max(sum(sizes), 1)
    each = -(-total // devices)
    count = max(1, min(each // LEAST_BUCKET, -(-each // bucket_bytes(total, devices)) + 1))
    middles = (end - size // 2 for end, size in zip(accumulate(sizes), sizes, strict=True))
    return [min(middle * count // total, count - 1) for middle in middles]
