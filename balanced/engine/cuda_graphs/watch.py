"""Watching one eager pass for the habits that a replay would skip.

A replay does what the Python would if that Python does the same each time. It does if it reads no tensor's value, no
host generator and nothing from outside the process, and if it leaves all that it can read as it found it.
"""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from balanced.engine.cuda_graphs.code import Code, is_library, line_naming, place, read_code, users_frame
from balanced.engine.cuda_graphs.reachable import Reachable
from balanced.engine.cuda_graphs.snapshot import Where
from balanced.engine.cuda_graphs.transformers_path import skipped_in_captures
from balanced.utils import torch_internals
from balanced.utils.seeding import keep_generator

P = ParamSpec("P")
T = TypeVar("T")
# Modules in C whose functions depend on their arguments alone.
_PURE = frozenset({
    "builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "collections",
    "_collections", "re", "_sre", "_abc", "_bisect", "_heapq", "_struct", "_string", "_json", "_codecs", "_typing",
    "_thread", "_weakref", "weakref", "_contextvars", "_warnings", "_imp", "sys", "types", "numpy", "torch",
})  # fmt: skip
_PRINTS, _DRAWS, _READS = "prints or logs", "draws random numbers on the host", "reads a tensor's value on the host"
_OF_TORCH = {
    **dict.fromkeys(["torch.manual_seed", "torch.seed"], "seeds a generator"),
    "torch._cuda_isCurrentStreamCapturing": "asks whether it is being captured",
    "torch._cuda_synchronize": "waits for the GPU",
}
_HABITS = {
    **_OF_TORCH,
    **dict.fromkeys(["builtins.print", "builtins.breakpoint"], _PRINTS),
    **dict.fromkeys(["_random", "posix.urandom"], _DRAWS),
    **dict.fromkeys(["torch.tolist", "torch.numpy"], _READS),
    **dict.fromkeys(["_io", "io", "builtins.input"], "uses a file"),
    **dict.fromkeys(["time", "datetime"], "reads the clock"),
}
_UNWATCHED = "importlib", "_frozen_importlib", "warnings", "_py_warnings"  # what they do, they do once


class HabitError(Exception):
    """Ends a trial pass before it does what could not be undone."""


@cache
def _defining_module(kind: type, method: str) -> str:
    in_c = (base for base in kind.__mro__ if not isinstance(vars(base).get(method), FunctionType | classmethod | None))
    return next(in_c, kind).__module__


def _habit_of_call(function: Any) -> str | None:
    """What is wrong with calling this function in C, if anything."""
    name = function.__name__
    owner: Any = getattr(function, "__self__", None)
    if (module := getattr(function, "__module__", None)) is None:
        kind: Any = owner if issubclass(type(owner), type) else type(owner)
        module = owner.__name__ if kind is ModuleType else _defining_module(kind, name)
    package = module.partition(".")[0]
    if habit := _HABITS.get(f"{package}.{name}") or _HABITS.get(package):
        return habit
    return None if package in _PURE else f"calls {module}.{name}, whose effects cannot be seen"


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    return None if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


class _Ops(torch_internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, look: Callable[..., None]) -> None:
        super().__init__()
        self._look = look

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._look(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class PassWatch:
    """Finds the first `habit` of a pass on `device`, and adds the functions that it runs to `codes`.

    It changes nothing in the pass. Only in a `trial` does it raise `HabitError`, at an effect that cannot be undone.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Any,
        codes: Mapping[CodeType, Code],
        device: torch.device,
        ignored: Iterable[Any] = (),
        trial: bool = False,
    ) -> None:
        self.codes, self.habit = dict(codes), _habit_of_layers(model)
        self.wrote = False  # whether it changed what a pass can read
        self.writes_to_model = False  # to a weight or a buffer, as a replay may
        self.needs_capture_path = False  # whether transformers read a tensor that it would not in a capture
        self._roots, self._ignored, self._device, self._trial = {"model": model, "task": task}, ignored, device, trial
        self.state = Reachable({})
        self._keep: list[Callable[[], None]] = []
        self._paused = 0
        self._unwatched: FrameType | None = None

    @property
    def clean(self) -> bool:
        """Whether a capture may follow this pass."""
        return not (self.habit or self.needs_capture_path)

    @property
    def objection(self) -> str:
        """Why it is not `clean`."""
        return self.habit or "transformers reads a tensor's value on the host"

    def undo(self) -> None:
        """After a trial, put back the Python state and the generators that it reached."""
        self.state.restore()
        for restore in self._keep:
            restore()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around the pass, in its thread."""
        self._generators = [(Where("np.random", "random"), np.random.random.__self__)]  # type: ignore[attr-defined]
        self._states = [_state_of(self._generators[0][1])]
        self._outside: dict[int, Where] = {}
        model = self._roots["model"]
        self._inside = set(map(_storage_of, (*model.parameters(), *model.buffers())))
        self._gradients: list[Any] = []
        with self._examining():
            self.state = Reachable(self._roots, self.codes.values(), self._ignored)
            self._take_in()
        earlier: Any = sys.getprofile()
        with torch_internals.dispatching([_Ops(self._on_op)]):
            sys.setprofile(self._on_event)
            try:
                yield
            finally:
                sys.setprofile(earlier if callable(earlier) else None)
                if hasattr(earlier, "enable"):  # cProfile
                    earlier.enable()
                self._unwatched = None
        with self._examining():
            self._conclude()

    @contextmanager
    def _examining(self) -> Iterator[None]:
        """Around the watch's own work, which may meet any object and must not end a run."""
        self._paused += 1
        try:
            yield
        except HabitError:
            raise
        except Exception as error:
            self._note(f"the pass could not be examined ({error!r})", final=True)
        finally:
            self._paused -= 1

    def unwatched(self, function: Callable[P, T]) -> Callable[P, T]:
        """`function`, which is no part of what is replayed."""

        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            self._paused += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._paused -= 1

        return call

    def _take_in(self) -> None:
        """Note the generators and the tensors that the search has found since the last call."""
        for where, generator in self.state.generators[len(self._generators) - 1 :]:
            self._generators.append((where, generator))
            self._states.append(state := _state_of(generator))
            self._keep += [keep_generator(generator)] if self._trial and state else []
        for where, tensor in self.state.tensors[len(self._gradients) :]:
            self._gradients.append(_gradient_of(tensor))
            if address := _storage_of(tensor):
                self._outside[address] = where
        for where, what in self.state.unchecked[:1]:
            self._note(self._at(where, f"uses {where.path}, which is {what}"), final=True)

    def _note(self, habit: str, final: bool = False) -> None:
        self.habit = self.habit or habit
        if final and self._trial:
            raise HabitError

    def _at(self, where: Where, habit: str) -> str:
        return f"{line_naming(self.codes, where.name) or 'the pass'} {habit}"

    def _note_here(self, frame: FrameType, habit: str, final: bool = False) -> None:
        frame = users_frame(frame)
        if skipped_in_captures(frame):
            self.needs_capture_path = True
        else:
            self._note(f"{place(frame.f_code.co_filename, frame.f_lineno)} {habit}", final)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._unwatched is not None:
            if event == "return" and frame is self._unwatched:
                self._unwatched = None
        elif self._paused:
            return
        elif event == "call":
            if frame.f_code not in self.codes:
                self._on_new_code(frame)
        elif event == "c_call" and (habit := _habit_of_call(argument)):
            self._on_call(frame, habit, argument)

    def _on_new_code(self, frame: FrameType) -> None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_UNWATCHED) or (module == __name__ and frame.f_code.co_name == "_on_op"):
            self._unwatched = frame
        elif module != __name__:
            with self._examining():
                self.codes[frame.f_code] = code = read_code(frame)
                self.state.add(code)
                self._take_in()

    def _on_call(self, frame: FrameType, habit: str, function: Any) -> None:
        """torch and our own code may use the clock or a generator's state in ways that change no result."""
        if habit == _READS and function.__self__.device != self._device:
            return
        packages, at = [], frame
        while is_library(module := at.f_globals.get("__name__")) and at.f_back:
            packages.append(str(module).partition(".")[0])
            at = at.f_back
        habit = _PRINTS if "logging" in packages else habit
        caller = next((package for package in packages if package in ("torch", "balanced", "hydra")), None)
        through_torch = caller == "torch" and habit in _OF_TORCH.values() and len(packages) <= 2  # no deeper
        if caller is None or habit == _READS or through_torch:
            self._note_here(frame, habit, final=habit not in (_PRINTS, _READS))

    def _on_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._paused or not hasattr(op, "tags"):
            return
        frame, tensors = sys._getframe(2), _tensors([*args, *kwargs.values()])
        if habit := _habit_of_op(op, args, kwargs, tensors, self._device):
            self._note_here(frame, habit, final=op.namespace == "c10d")
        for storage in filter(None, map(_storage_of, _written(op, args, kwargs))):
            self.writes_to_model |= storage in self._inside
            if where := self._outside.get(storage):
                self.wrote = True
                self._note_here(frame, f"writes to {where.path}, which is no buffer of the model", final=True)

    def _conclude(self) -> None:
        for (where, generator), before in zip(self._generators, self._states, strict=True):
            if _state_of(generator) != before:
                self._note(self._at(where, f"{_DRAWS}, from {where.path}"))
        for (where, tensor), before in zip(self.state.tensors, self._gradients, strict=True):
            if _gradient_of(tensor) != before:
                self._note(self._at(where, f"gives a gradient to {where.path}, which is no weight of the model"))
        if changed := next(self.state.changes(), None):
            self.wrote = True
            self._note(self._at(changed, f"changes {changed.path}"))


def _habit_of_layers(model: nn.Module) -> str | None:
    for path, layer in model.named_modules(prefix="model"):
        if isinstance(layer, nn.RNNBase) and layer.training and layer.dropout and layer.num_layers > 1:
            return f"{path} has dropout, whose state cuDNN keeps outside torch's generators"
    return None


def _tensors(arguments: list[Any]) -> list[Tensor]:
    lists = (each if isinstance(each, list | tuple) else [each] for each in arguments)
    return [each for values in lists for each in values if isinstance(each, Tensor)]


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """What an op changes. BatchNorm only reads its running statistics in evaluation mode, and in backward."""
    if "batch_norm" in (name := op.overloadpacket.__name__):
        reads = "backward" in name or "no_training" in name
        if reads or torch_internals.named_arguments(op, args, kwargs).get("training") is False:
            return []
    return torch_internals.written_by(op, args, kwargs)


def _storage_of(tensor: Any) -> int:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return int(tensor.untyped_storage().data_ptr()) if dense else 0


def _gradient_of(tensor: Tensor) -> Any:
    grad = tensor.grad if tensor.is_leaf else None
    return None if grad is None else (id(grad), *torch_internals.versions([grad]))


def _habit_of_op(op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], device: torch.device) -> str | None:
    """What keeps this ATen op from being replayed on `device`, if anything."""
    name, target = op.overloadpacket.__name__, kwargs.get("device")
    if op.namespace == "c10d":
        return "runs a collective"
    if any(tensor.layout != torch.strided for tensor in tensors):
        return "uses a sparse tensor, whose size may depend on the data"
    on_device = any(tensor.device.type == device.type for tensor in tensors)
    if not on_device and (target is None or target.type != device.type):
        return _DRAWS if torch.Tag.nondeterministic_seeded in op.tags else None
    if torch.Tag.data_dependent_output in op.tags:
        return _READS
    if name in ("index", "index_put", "index_put_") and any(i is not None and i.dtype == torch.bool for i in args[1]):
        return "indexes with a mask" if name == "index" or args[2].numel() > 1 else None
    if torch.Tag.dynamic_output_shape in op.tags and name != "index" and "output_size" not in kwargs:
        return f"calls {name}, whose result's shape depends on the data"
    if (
        name in ("_to_copy", "copy_")
        and len({each.type for each in (target or device, *(t.device for t in tensors))}) > 1
    ):
        return "copies between the host and the GPU"
    return None
