"""Live tensor bytes per device, for devices that no allocator tells apart."""

import inspect
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from balanced.core.devices import active_stream
from balanced.utils import torch_internals
from balanced.utils.torch_internals import TorchDispatchMode


def _dense(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if hasattr(value, "to_local"):  # a DTensor's own storage has the size of all shards, and no memory
            yield from _dense([getattr(value, name) for name in value.__tensor_flatten__()[0]])  # type: ignore[attr-defined]
        elif value.layout == torch.strided:
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _dense(item)


def _adds_linear_bias(func: Any, args: Any) -> bool:
    """nn.Linear adds its bias in place to a product of strided input, except while a dispatch mode watches."""
    if func is not torch.ops.aten.add.Tensor or not isinstance(args[1], Tensor) or args[1].dim() != 1:
        return False
    frame = inspect.currentframe()
    while frame and frame.f_code is not nn.Linear.forward.__code__:
        frame = frame.f_back
    return frame is not None and args[0].dim() > 2


@dataclass
class _Block:
    """A live storage, and the index of the device that it is charged to."""

    index: int
    size: int
    alive: Any  # the weak reference whose callback frees the block


class MemoryTracker(TorchDispatchMode):
    """Charges each new storage to the device in scope or else, as on real devices, to that of the op's input."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        super().__init__()
        self._devices = devices
        self._blocks: dict[int, _Block] = {}
        self._lock = threading.RLock()  # reentrant: the collector can free a tensor while it is held
        self._last = 0
        self._gathered: set[int] = set()  # FSDP's gathered weights, which it frees by resizing their storage
        self.live: Counter[int] = Counter()
        self.peak: Counter[int] = Counter()

    @contextmanager
    def counting(self) -> Iterator[None]:
        """The context in which tensors are counted. Compiled code allocates past the dispatcher, so it runs eagerly."""
        with (
            torch.compiler.set_stance("force_eager") if torch_internals.compiler_loaded() else nullcontext(),
            torch_internals.dispatching([self]),
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:  # a view of the whole batch is not the device's memory
            self.charge(func, args, result)
        if func.namespace == "fsdp":
            for tensor in _dense(kwargs.get("out") if kwargs else None):
                self.adopt(tensor, self._last)
                self._gathered.add(id(tensor.untyped_storage()))
        return result

    def charge(self, func: Any, args: Any, result: Any) -> int:
        """Count an op's results, and return the index of its device."""
        index = self._index_of(args)
        if _adds_linear_bias(func, args):
            self.release(args[0])
        for tensor in _dense(result):
            self.adopt(tensor, index)
        return index

    def _index_of(self, args: Any) -> int:
        if (scope := active_stream()) is not None:
            return scope.index
        for tensor in _dense(args):
            if block := self._blocks.get(id(tensor.untyped_storage())):
                self._last = block.index
                break
        return self._last

    def adopt(self, tensor: Tensor, index: int) -> None:
        """Count a tensor for the device of that index, unless its storage is counted already."""
        if tensor.layout != torch.strided:
            return
        storage = tensor.untyped_storage()
        key = id(storage)
        with self._lock:
            if key not in self._blocks:
                if tensor.device != self._devices[index]:
                    return  # such as a batch on the host, on its way to a GPU
                self._blocks[key] = _Block(index, 0, weakref.ref(storage, lambda _: self._free(key)))
            block = self._blocks[key]
            for other in list(self._gathered):
                if (held := self._blocks.get(other)) is None or not held.alive():  # an empty storage is false
                    self._gathered.discard(other)
                    if held:
                        self.live[held.index], held.size = self.live[held.index] - held.size, 0
            self.live[block.index] += storage.nbytes() - block.size
            block.size = storage.nbytes()
            self.peak[block.index] = max(self.peak[block.index], self.live[block.index])

    def release(self, tensor: Tensor) -> None:
        """Stop counting a tensor's storage."""
        if (key := id(tensor.untyped_storage())) in self._blocks:
            self._free(key)

    def _free(self, key: int) -> None:
        with self._lock:
            block = self._blocks.pop(key)
            self.live[block.index] -= block.size
