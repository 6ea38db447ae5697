"""Finding a model's repeated blocks: the units of recomputation and of sharding."""

from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from balanced.utils import torch_internals

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_SIDE_BY_SIDE = "experts", "heads"  # lists of these are parts of one block, and not a stack of blocks
_WHOLE_SIZE = "balanced_whole_size"


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The layers of a transformer, the residual blocks of a ResNet and the like, by name. None is inside another.

    A block's class occurs at least twice in one list of modules. A stage, which is mostly such a list, yields its
    blocks. A model with no such list yields any sibling modules of one class, as the levels of a U-Net are.
    """
    lists = (_members(module) for module in model.modules() if isinstance(module, _CONTAINERS))
    classes = {kind for members in lists for kind in _repeated(members) if not issubclass(kind, nn.Sequential)}
    found = set(map(id, _stacked(model, classes))) or set(map(id, _siblings(model)))
    return {name: module for name, module in model.named_modules() if id(module) in found}


def _members(module: nn.Module) -> Iterator[nn.Module]:
    """The children, with those of nested lists, and once for each place that they have."""
    for child in torch_internals.own_modules(module).values():
        if type(child) in (nn.ModuleList, nn.ModuleDict):
            yield from _members(child)
        elif child is not None:
            yield child


def keep_size(weight: nn.Parameter) -> None:
    """Call it before a weight is cut to one rank's rows, so that all ranks and the planner find the same blocks."""
    vars(weight)[_WHOLE_SIZE] = weight.numel()


def _size(module: nn.Module) -> int:
    return sum(1 if nn.parameter.is_lazy(w) else vars(w).get(_WHOLE_SIZE, w.numel()) for w in module.parameters())


def _repeated(modules: Iterable[nn.Module]) -> set[type]:
    """The classes that occur more than once among those `modules` that are made of layers with weights."""
    eager = (module for module in modules if not isinstance(module, torch.jit.ScriptModule))
    counts = Counter(type(module) for module in eager if any(map(_size, module.children())))
    return {kind for kind, count in counts.items() if count > 1}


def _is_stage(module: nn.Module, classes: set[type]) -> bool:
    lists = [module, *(child for name, child in module.named_children() if not name.endswith(_SIDE_BY_SIDE))]
    inner = {m for each in lists if isinstance(each, _CONTAINERS) for m in _members(each) if type(m) in classes}
    return 2 * sum(map(_size, inner)) > _size(module)


def _stacked(module: nn.Module, classes: set[type]) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, _CONTAINERS) and type(child) in classes and not _is_stage(child, classes):
            yield child
        else:
            yield from _stacked(child, classes)


def _siblings(module: nn.Module) -> Iterator[nn.Module]:
    classes = _repeated(members := list(_members(module)))
    for child in members:
        if type(child) in classes:
            yield child
        elif not isinstance(child, torch.jit.ScriptModule):
            yield from _siblings(child)
