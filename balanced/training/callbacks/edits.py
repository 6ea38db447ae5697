"""The attributes that callbacks set on the model and the task, kept for the other ranks and for a resume."""

from collections.abc import Iterable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from balanced.training.checkpoint.files import plain
from balanced.utils import torch_internals
from balanced.utils.tensors import to_cpu

Edit = tuple[str, Any, Any]  # the path of an object, a dict or a list; a key in it; the value
_SCALARS = bool, int, float, str, type(None)
_DEPTH, _LONGEST = 2, 256  # as far as `task.criterion.weights["boxes"]`; a longer container holds data
_TRAINED = "requires_grad"


class _Version(NamedTuple):
    """Stands for a tensor's values in a comparison."""

    id: int
    writes: int


def _fields(owner: Any) -> Any:
    """The dict or list through which an object's attributes or entries are set. None if it has none."""
    if isinstance(owner, dict | list):
        return owner if len(owner) <= _LONGEST else None
    if isinstance(owner, Tensor | type | ModuleType):
        return None
    return owner.keywords if isinstance(owner, partial) else getattr(owner, "__dict__", None)


def _items(fields: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(fields) if isinstance(fields, list) else fields.items()


def _comparable(value: Any) -> Any:
    """A value that can be stored, in a form that tells whether it has changed. Ellipsis for any other."""
    if isinstance(value, Tensor):
        return (
            ... if value.grad_fn or value.is_inference() else _Version(id(value), torch_internals.versions([value])[0])
        )
    if isinstance(value, _SCALARS) or (type(value) is tuple and all(isinstance(x, _SCALARS) for x in value)):
        return repr(value)  # NaN equals itself, and 1 is not True
    return repr(value.item()) if type(value).__module__ == "numpy" and getattr(value, "shape", 0) == () else ...


class Edits:
    """The numbers, texts, tensors, modes and `requires_grad` flags that were changed between `begin` and `end`."""

    def __init__(self, model: nn.Module, task: Any) -> None:
        self._model, self._task = model, task
        self._made: dict[tuple[str, Any], Any] = {}
        self._before: dict[tuple[str, Any], tuple[Any, Any]] | None = None

    def begin(self) -> None:
        """Note what all of them are now, unless that has been done since the last `end`."""
        self._before = self._before or self._read()

    def end(self) -> list[Edit] | None:
        """The edits since `begin`. None if that was not called."""
        before, self._before = self._before, None
        if before is None:
            return None
        edits = [
            (*place, to_cpu(plain(value), copy=True))
            for place, (form, value) in self._read().items()
            if place not in before or before[place][0] != form
        ]
        self._made |= {(path, key): value for path, key, value in edits}
        return edits

    def made(self) -> list[Edit]:
        """The last edit of each attribute."""
        return [(path, key, value) for (path, key), value in self._made.items()]

    def apply(self, edits: Iterable[Edit]) -> None:
        """Make edits that another rank, or the run before its resume, recorded."""
        owners, weights = self._owners(), dict(self._model.named_parameters(prefix="model"))
        for path, key, value in edits:
            self._made[path, key] = value
            if key == _TRAINED and path in weights:
                weights[path].requires_grad_(value)
            elif isinstance(fields := owners.get(path), list):
                fields[key : key + 1] = [self._placed(value, fields[key] if key < len(fields) else None)]
            elif fields is not None:
                fields[key] = self._placed(value, fields.get(key))

    @staticmethod
    def _placed(value: Any, old: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(old.device if isinstance(old, Tensor) else "cpu", copy=True)

    def _owners(self) -> dict[str, Any]:
        roots: dict[str, Any] = dict(self._model.named_modules(prefix="model"))
        task = self._task
        roots |= dict(task.named_modules(prefix="task")) if isinstance(task, nn.Module) else {"task": task}
        level = {path: fields for path, root in roots.items() if (fields := _fields(root)) is not None}
        found, seen = dict(level), set(map(id, level.values()))
        for _ in range(_DEPTH):
            level, parents = {}, level
            for path, parent in parents.items():
                for key, value in _items(parent):
                    private = isinstance(key, str) and key[:1] == "_" and isinstance(roots.get(path), nn.Module)
                    if not private and (fields := _fields(value)) is not None and id(fields) not in seen:
                        seen.add(id(fields))
                        level[f"{path}.{key}"] = fields
            found |= level
        return found

    def _read(self) -> dict[tuple[str, Any], tuple[Any, Any]]:
        weights = self._model.named_parameters(prefix="model")
        found: dict[tuple[str, Any], Any] = {(name, _TRAINED): (w.requires_grad,) * 2 for name, w in weights}
        for path, fields in self._owners().items():
            for key, value in _items(fields):
                if isinstance(key, str | int) and (form := _comparable(value)) is not ...:
                    found[path, key] = form, value
        return found
