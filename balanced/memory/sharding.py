"""Which weights `fsdp` shards, and which of them it gathers together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from balanced.memory.blocks import repeated_blocks
from balanced.memory.chunked_loss.heads import wide_heads
from balanced.replication.replicate import recurrent_weights
from balanced.utils import torch_internals

_LARGE_LAYER = 2**14  # weights: a smaller layer is not worth collectives of its own


class Group(NamedTuple):
    """Weights that are gathered together: while `module` runs or, if that is None, for the whole pass."""

    module: nn.Module | None
    names: list[str]


def most_rows(shape: torch.Size, ranks: int) -> int:
    """The rows of the first rank. `fully_shard` cuts as `torch.chunk` does, and pads the last shards to this."""
    return -(-shape[0] // ranks)


def first_shard(weight: Tensor, ranks: int) -> Tensor:
    """The first rank's rows, as a view. No rank has more."""
    return weight[: most_rows(weight.shape, ranks)]


def sharded_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The matrices and larger tensors, by name. The others stay whole on every rank, as under `ddp`.

    Scalars, biases and norms are small, and AMP needs some of them in fp32. cuDNN moves an RNN's weights into a buffer
    of its own, and a gradient hook would not be called for the gathered copy of its weight.
    """
    recurrent = recurrent_weights(model)

    def is_sharded(weight: nn.Parameter) -> bool:
        plain = type(weight) is nn.Parameter and weight.layout == torch.strided and weight.is_floating_point()
        matrix = weight.dim() > 1 and weight.numel() > 0
        return plain and matrix and id(weight) not in recurrent and not torch_internals.has_gradient_hooks(weight)

    return {name: weight for name, weight in model.named_parameters() if is_sharded(weight)}


def groups(model: nn.Module, sizes: Mapping[str, int]) -> list[Group]:
    """The rest of the model, and then each repeated block. `sizes` has the sharded weights' elements, by name.

    In a model with no such blocks, each large layer stands for one. A weight that is tied across them is in the rest,
    and so is a wide last layer, whose weight the chunked loss reads after the layer's call.
    """
    names = {id(weight): name for name, weight in model.named_parameters() if name in sizes}
    own = {key: sizes[name] for key, name in names.items()}
    heads = list(wide_heads(model))
    modules = list(repeated_blocks(model).values()) or list(dict.fromkeys(_large_layers(model, own, heads)))
    numbers = {id(module): number for number, module in enumerate(modules, 1)}
    homes: dict[int, set[int]] = defaultdict(set)

    def visit(module: nn.Module, home: int) -> None:
        home = numbers.get(id(module), home)
        for weight in module.parameters(recurse=False):
            homes[id(weight)].add(home)
        for child in module.children():
            visit(child, home)

    visit(model, 0)
    found = [Group(module, []) for module in (None, *modules)]
    for key, name in names.items():
        found[max(homes[key]) if len(homes[key]) == 1 else 0].names.append(name)
    return [group for group in found if group.module is None or group.names]


def _large_layers(module: nn.Module, sizes: Mapping[int, int], heads: list[nn.Linear]) -> Iterator[nn.Module]:
    for child in module.children():
        large = sum(sizes.get(id(weight), 0) for weight in child.parameters(recurse=False)) >= _LARGE_LAYER
        if large and not isinstance(child, nn.ParameterList | nn.ParameterDict) and child not in heads[:1]:
            yield child
        else:
            yield from _large_layers(child, sizes, heads)
