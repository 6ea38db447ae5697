"""What code inside a recomputed block needs in order to act only once, although it runs twice."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from balanced.utils import torch_internals

T = TypeVar("T")
_UNCHANGED = nullcontext()


class _Current(threading.local):
    """The results that this thread's block is recording, or those that it has yet to hand out again."""

    recorded: list[Any] | None = None
    left: Iterator[Any] | None = None


_current = _Current()


def in_second_pass() -> bool:
    """Whether this thread is running a block again, for its backward pass."""
    return _current.left is not None


def once(compute: Callable[[], T]) -> T:
    """`compute()`. In a block's second pass it is not called, and the first pass's result is returned."""
    if _current.left is not None:
        return cast(T, next(_current.left))
    result = compute()
    if _current.recorded is not None:
        _current.recorded.append(result)
    return result


@contextmanager
def block_pass(results: list[Any], second: bool) -> Iterator[None]:
    """Around a pass of a block: `once` fills `results` in the first, and reads them in the `second`."""
    before = _current.recorded, _current.left
    _current.recorded, _current.left = (None, iter(results)) if second else (results, None)
    try:
        yield
    finally:
        _current.recorded, _current.left = before


@contextmanager
def _past_hooks() -> Iterator[None]:
    with (
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch_internals.past_selective_checkpointing(),
    ):
        yield


def past_checkpointing() -> AbstractContextManager[None]:
    """What runs inside is no part of this thread's activation checkpointing."""
    return _past_hooks() if torch_internals.saves_through_hooks() else _UNCHANGED
