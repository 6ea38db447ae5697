"""One call of a block under torch's non-reentrant checkpoint, whose second pass repeats the first and changes nothing.

torch rewinds its own generators and restores autocast. The rest is here: the block's state and arguments, the host's
generators, and whatever goes through `second_pass.once`.
"""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from balanced.memory.block_snapshot import Arguments, BlockSnapshot
from balanced.utils import pytree, torch_internals
from balanced.utils.second_pass import block_pass, in_second_pass, once
from balanced.utils.torch_internals import TorchDispatchMode

# Their layers and hooks are written to be checkpointed.
_LIBRARIES = "torch.", "torchvision.", "timm.", "transformers.", "accelerate.", "peft.", "balanced."
_thread = threading.local()


def from_library(code: Any) -> bool:
    """Whether a class or a hook is known to draw nothing on the host, and to write nothing unseen."""
    return str(getattr(getattr(code, "func", code), "__module__", "")).startswith(_LIBRARIES)


class _KeptDraws(TorchDispatchMode):
    """Keeps what random ops give in the first pass, for the second.

    A CUDA graph can rewind its generator only to a point within itself, and SyncBatchNorm cuts a pass into many.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not draws(func, args, kwargs):
            return func(*args, **kwargs)
        result = None if in_second_pass() else func(*args, **kwargs)
        if func is torch.ops.aten.native_dropout.default:  # its mask is enough
            mask = once(lambda: result[1].detach())  # type: ignore[index]
            scale = 1 / (1 - args[1]) if args[1] < 1 else 0.0
            return result or (torch.ops.aten.native_dropout_backward(args[0], mask, scale), mask.detach())
        written = [each for each in torch_internals.written_by(func, args, kwargs) if each is not None]
        in_place = bool(written) and func.__name__.partition(".")[0].endswith("_")
        kept, values = once(lambda: pytree.map_tensors(torch.clone, (None if in_place else result, written)))
        if not in_second_pass():
            return result
        for tensor, drawn in zip(written, values, strict=True):
            tensor.copy_(drawn)
        return args[0] if in_place else pytree.map_tensors(torch.clone, kept)


def draws(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether an ATen op draws random numbers. Attention's kernels are tagged so even with no dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()) or "backward" in op.__name__:
        return False
    if "attention" in op.__name__:
        return bool(torch_internals.named_arguments(op, args, kwargs).get("dropout_p"))
    return op is not torch.ops.aten.native_dropout.default or args[2] is not False


@contextmanager
def cut_before_backward() -> Iterator[None]:
    """Around a pass whose capture is cut between forward and backward, as a `WholeBatchLoss`'s is."""
    _thread.cut = True
    try:
        yield
    finally:
        _thread.cut = False


@contextmanager
def uncached_casts() -> Iterator[None]:
    """A block without autocast's cache, which would hold a half-precision copy of every weight."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _host_generators() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _have_moved(before: tuple[Any, Any]) -> bool:
    python, numpy = _host_generators()
    return bool(python != before[0] or numpy[2:] != before[1][2:] or (numpy[1] != before[1][1]).any())


@contextmanager
def _rewound(states: tuple[Any, Any] | None) -> Iterator[None]:
    if states is None:
        yield
        return
    now = _host_generators()
    random.setstate(states[0])
    np.random.set_state(states[1])
    try:
        yield
    finally:
        random.setstate(now[0])
        np.random.set_state(now[1])


class _Passes:
    """What `checkpoint` calls: once in forward, and again in each backward pass."""

    def __init__(
        self, forward: Callable[..., Any], modules: Sequence[nn.Module], arguments: Arguments, keep_draws: bool
    ) -> None:
        self._forward, self._modules = forward, modules
        self._modes = [_KeptDraws()] if keep_draws else []
        self._results: list[Any] = []
        self._arguments: Arguments | None = arguments  # until the first pass
        self._snapshot: BlockSnapshot
        self._generators: tuple[Any, Any] | None = None

    def __call__(self, _: Tensor) -> Any:
        if self._arguments is None:
            with self._snapshot.restored() as arguments, _rewound(self._generators):
                return self._run(arguments, second=True)
        arguments, self._arguments = self._arguments, None
        self._snapshot = BlockSnapshot(self._modules, arguments)
        before = None if all(map(from_library, set(map(type, self._modules)))) else _host_generators()  # slow to read
        result = self._run(arguments, second=False)
        self._snapshot.settle()
        self._generators = before if before and _have_moved(before) else None
        return result

    def _run(self, arguments: Arguments, second: bool) -> Any:
        with uncached_casts(), block_pass(self._results, second), torch_internals.dispatching(self._modes):
            return self._forward(*arguments[0], **arguments[1])


def checkpointed(forward: Callable[..., Any], modules: Sequence[nn.Module], arguments: Arguments, cut: bool) -> Any:
    """`forward`'s result, with none of its activations kept. `modules` are the block's, itself first.

    `cut` says that a capture of this pass may be cut into several CUDA graphs.
    """
    device = next(modules[0].parameters()).device
    keep_draws = (cut or getattr(_thread, "cut", False)) and _capturing(device)
    passes = _Passes(forward, modules, arguments, keep_draws)
    # The empty tensor tells torch whose generator and autocast to restore.
    return checkpoint(passes, torch.empty(0, device=device), use_reentrant=False, preserve_rng_state=not keep_draws)
