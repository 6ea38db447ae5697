"""Finding the state that a training pass writes where neither the replicas nor a checkpoint may follow it."""

import math
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from balanced.checks.additivity import Passes, traceless
from balanced.checks.rollback import Rollback, class_attributes
from balanced.core.metrics import LossFn
from balanced.optim.update import Update
from balanced.utils import torch_internals

_DEPTH, _WIDTH = 6, 64


class WrittenState(NamedTuple):
    """The paths of what changes from one training pass to the next, even on the same samples."""

    task: list[str]
    model: list[str]  # outside its state dict
    changes_loss: bool


def _values(value: Any, path: str, seen: set[int], depth: int = _DEPTH) -> Iterator[tuple[str, str]]:
    """A summary of each number and tensor that `value` holds, by its path. Submodules count as no deeper."""
    if isinstance(value, int | float | count):
        yield path, repr(value)
    elif isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        if not isinstance(value, nn.Parameter):
            yield path, f"{value.shape} {value.sum().item()} {(value * value).sum().item()}"
    elif depth and id(value) not in seen and not isinstance(value, str | type):
        seen.add(id(value))
        if isinstance(value, dict | list | tuple | deque):
            yield path, str(len(value))
            parts: dict[Any, Any] = dict(islice(value.items() if isinstance(value, dict) else enumerate(value), _WIDTH))
        elif isinstance(value, partial):
            parts = value.keywords
        elif type(value).__module__ in ("builtins", "logging"):
            return
        else:
            parts = class_attributes(type(value)) | getattr(value, "__dict__", {})
        if isinstance(value, nn.Module):
            parts |= parts.pop(torch_internals.BUFFERS) | parts.pop(torch_internals.MODULES)  # named as in a state dict
        for key, part in parts.items():
            yield from _values(part, f"{path}.{key}", seen, depth - (not isinstance(part, nn.Module)))


def find_written_state(module: nn.Module, task: LossFn, batch: Any, size: int, update: Update) -> WrittenState:
    """Run two passes on the same rows, and undo them. What only the first writes is a cache, and does not count."""
    passes, losses, states = Passes(module, task, batch, size, 0), [], []
    passes.autocast = partial(update.autocast, passes.device)
    with traceless(passes.device), passes.state().trial(0):
        for _ in range(2):
            with Rollback([], passes.device).trial(0):  # the same random numbers
                losses.append(passes.run(tuple(range(min(size, 2))))["loss"])
            seen: set[int] = set()
            states.append(dict([*_values(module, "model", seen), *_values(task, "task", seen)]))
    saved = {f"model.{key}" for key in module.state_dict()}
    changed = [path for path, first in states[0].items() if states[1].get(path) != first and path not in saved]
    task_paths, model_paths = ([path for path in changed if path.startswith(root)] for root in ("task", "model"))
    return WrittenState(task_paths, model_paths, not math.isclose(*losses, rel_tol=1e-6))
