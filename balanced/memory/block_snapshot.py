"""What a block is called with and what it holds, as it was before the call, so that the call can be repeated."""

import copy
import logging
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from balanced.comm.copy import by_dtype
from balanced.replication import values
from balanced.replication.module_state import LARGE
from balanced.utils import geometric, pytree, torch_internals
from balanced.utils.errors import RunError

WAY_OUT = "Train without recomputation (parallel.recompute=false, or recompute=False)"
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_USUAL = frozenset(vars(nn.Module()))  # the attributes of any module
_COUNTER = 2**10  # bytes: larger tensors in a cache object are too many to copy for each block
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState


class _Copier:
    """Copies containers, and objects that hold data, around the tensors that `tensor` gives for the old ones.

    `tensor` is also told where it found one: in a `module`, in the `arguments`, or in an `object` among those.
    """

    def __init__(self, tensor: Callable[[Tensor, str], Tensor], weights: Sequence[Tensor]) -> None:
        self._tensor = tensor
        self._known: dict[int, Any] = {id(weight): weight for weight in weights}

    def attributes(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A copy of a module's `__dict__`."""
        weights, buffers = torch_internals.PARAMETERS, torch_internals.BUFFERS
        new: dict[str, Any] = fields | {
            weights: fields[weights].copy(),
            buffers: self(fields[buffers], "module") if fields[buffers] else {},
        }
        for name in fields.keys() - _USUAL:
            if type(value := fields[name]) not in values.ATOMS:
                new[name] = self(value, "module")
        return new

    def __call__(self, value: Any, place: str = "arguments") -> Any:
        if type(value) in values.ATOMS:
            return value
        if (key := id(value)) not in self._known:
            self._known[key] = value  # ends cycles
            self._known[key] = self._copy(value, place)
        return self._known[key]

    def _copy(self, value: Any, place: str) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value, place) if type(value) is Tensor else value
        if type(value) is dict and not values.is_long(value):
            return {key: self(item, place) for key, item in value.items()}
        if place == "module" and type(value).__module__.startswith(
            "transformers."
        ):  # its config, which is slow to copy
            return value
        if isinstance(value, set | deque) or (isinstance(value, list | dict) and values.is_long(value)):
            return copy.copy(value)
        if isinstance(value, tuple | list | dict) or geometric.is_graph(value):
            parts = {key: self(part, place) for key, part in pytree.children(value).items()}
            return pytree.rebuild(value, parts) if parts or not isinstance(value, tuple) else value
        if isinstance(value, _GENERATORS) or (isinstance(value, np.ndarray) and value.nbytes <= LARGE):
            return copy.deepcopy(value)
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).set_state(value.get_state())
        if callable(value) or isinstance(value, logging.Logger) or not values.is_plain(value):
            return value
        if place == "module" and not values.holds_only_data(value):  # such as FSDP's state
            return value
        kind: Any = type(value)
        new = self._known[id(value)] = kind.__new__(kind)
        inner = place if place == "module" else "object"
        vars(new).update({name: self(field, inner) for name, field in vars(value).items()})
        return new


def _is_writable(tensor: Tensor) -> bool:
    """Whether it is dense and not expanded."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


@torch.no_grad()
def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """With the same strides, by which some ops choose what to save."""
    new = [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in tensors]
    for group in by_dtype(tensors):
        for i in group:
            if tensors[i].nbytes > LARGE:  # the kernel for lists would leave most of a GPU idle
                new[i].copy_(tensors[i])
        if small := [i for i in group if tensors[i].nbytes <= LARGE]:
            torch_internals.copy_all([new[i] for i in small], [tensors[i] for i in small])
    return new


class BlockSnapshot:
    """A block's arguments, attributes and buffers before a call. Call `settle` after that call.

    It holds no tensor's history and none of the caller's objects: a KV cache would tie the graph into a cycle.
    """

    def __init__(self, modules: Sequence[nn.Module], arguments: Arguments) -> None:
        self._name, self._modules = type(modules[0]).__name__, modules
        owned = map(torch_internals.own_parameters, modules)
        self._weights = [weight for weights in owned for weight in weights.values() if weight is not None]
        self._held: list[Tensor] = []
        self._written: list[Tensor] = []  # or that may have been
        self._exposed: list[Tensor] = []  # copied for the length of the call
        copier = _Copier(self._hold, self._weights)
        self._arguments: Arguments = copier(arguments)
        self._fields = [copier.attributes(vars(module)) for module in modules]
        self._before = _copies(self._exposed)
        self._versions = torch_internals.versions([*self._weights, *self._held])

    def _hold(self, tensor: Tensor, place: str) -> Tensor:
        self._held.append(held := tensor.detach().requires_grad_(tensor.requires_grad))
        if _is_writable(held) and (place != "object" or held.nbytes <= _COUNTER):
            self._exposed.append(held)
            # BatchNorm's writes raise no version, and a later block may write to a cache.
            if place != "arguments" and held.nbytes <= LARGE:
                self._written.append(held)
        return held

    def settle(self) -> None:
        """Keep the copies of the tensors that the call may have changed, and free the others."""
        count = len(self._weights)
        if torch_internals.versions(self._weights) != self._versions[:count]:
            raise RunError(f"{self._name} changes a weight in its forward pass, so it cannot run twice. {WAY_OUT}.")
        versions = dict(zip(map(id, self._held), self._versions[count:], strict=True))
        written, now = set(map(id, self._written)), torch_internals.versions(self._exposed)
        # The caller may go on to change the block's input, as in `x += block(x)`.
        first = next((each for each in self._arguments[0] if isinstance(each, Tensor)), None)
        for held, before, version in zip(self._exposed, self._before, now, strict=True):
            if version != versions[id(held)] and id(held) not in written:
                self._written.append(held)
            if version != versions[id(held)] or id(held) in written or held is first:
                held.data = before
                del versions[id(held)]
        self._held, self._versions = [held for held in self._held if id(held) in versions], list(versions.values())
        self._exposed, self._before = [], []

    @contextmanager
    def restored(self) -> Iterator[Arguments]:
        """The arguments, while the modules hold what they did then. Whatever is written meanwhile is dropped."""
        if torch_internals.versions(self._held) != self._versions:
            raise RunError(
                f"A tensor that {self._name} was given has since been changed in place, so its activations cannot be "
                f"recomputed. If it is a cache, pass use_cache=False. Or: {WAY_OUT}."
            )
        plain = [held for held in self._written if not held.requires_grad]
        fresh = dict(zip(map(id, plain), _copies(plain), strict=True))
        fresh |= {id(held): held.clone() for held in self._written if held.requires_grad}
        copier = _Copier(lambda held, _: fresh.get(id(held), held), self._weights)
        arguments, own = copier(self._arguments), list(map(vars, self._modules))
        try:
            for module, fields in zip(self._modules, self._fields, strict=True):
                object.__setattr__(module, "__dict__", copier.attributes(fields))
            yield arguments
        finally:
            for module, fields in zip(self._modules, own, strict=True):
                object.__setattr__(module, "__dict__", fields)
