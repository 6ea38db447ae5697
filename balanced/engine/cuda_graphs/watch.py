"""Watching one eager pass for the habits that a replay would skip.

A replay does what the Python would if that Python does the same each time. It does if it reads no tensor's value, no
host generator and nothing from outside the process, and if it leaves all that it can read as it found it.
"""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from balanced.engine.cuda_graphs.code import Codes, is_library, line_naming, place, read_code, users_frame
from balanced.engine.cuda_graphs.habits import (
    DRAWS,
    OF_TORCH,
    PRINTS,
    READS,
    habit_of_call,
    habit_of_layers,
    habit_of_op,
    may_matter,
    written,
)
from balanced.engine.cuda_graphs.reachable import Reachable
from balanced.engine.cuda_graphs.snapshot import Where
from balanced.engine.cuda_graphs.transformers_path import skipped_in_captures
from balanced.utils import torch_internals
from balanced.utils.seeding import keep_generator

P = ParamSpec("P")
T = TypeVar("T")
# What these do, they do once.
_UNWATCHED = "importlib", "_frozen_importlib", "_frozen_importlib_external", "warnings", "_py_warnings"


class HabitError(Exception):
    """Ends a trial pass before it does what could not be undone."""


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
        if may_matter(func):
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
        codes: Codes,
        device: torch.device,
        ignored: Iterable[Any] = (),
        trial: bool = False,
    ) -> None:
        self.codes, self.habit = dict(codes), habit_of_layers(model)
        self.wrote = False  # whether it changed what a pass can read
        self.writes_to_model = False  # to a weight or a buffer, as a replay may
        self.needs_capture_path = False  # whether transformers read a tensor that it would not in a capture
        self._roots, self._ignored, self._device, self._trial = {"model": model, "task": task}, ignored, device, trial
        self.state = Reachable({})
        self._keep: list[Callable[[], None]] = []
        self._paused, self._in_one_hot = 0, False
        self.several_gpus = False  # whether other replicas are on other GPUs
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
            if self.several_gpus and not tensor.is_cpu and not where.path.startswith("model."):
                self._note(self._at(where, f"may use {where.path}, which is on one GPU and no buffer of the model"))
        for where, what in self.state.unchecked[:1]:
            self._note(self._at(where, f"may use {where.path}, which is {what}"), final=True)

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
            if (id(frame.f_code), id(frame.f_globals)) not in self.codes:
                self._on_new_code(frame)
        elif event != "return" and argument.__name__ == "one_hot" and self._device.type == "cpu":
            self._in_one_hot = event == "c_call"  # which reads its input only on the CPU
        elif event == "c_call" and (habit := habit_of_call(argument)):
            self._on_call(frame, habit, argument)

    def _on_new_code(self, frame: FrameType) -> None:
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] in _UNWATCHED or (module == __name__ and frame.f_code.co_name == "_on_op"):
            self._unwatched = frame
        elif module != __name__:
            with self._examining():
                self.codes[id(frame.f_code), id(frame.f_globals)] = code = read_code(frame)
                self.state.add(code)
                self._take_in()

    def _on_call(self, frame: FrameType, habit: str, function: Any) -> None:
        """torch and our own code may use the clock or a generator's state in ways that change no result."""
        if habit == READS and function.__self__.device != self._device:
            return
        packages, at = [], frame
        while is_library(module := at.f_globals.get("__name__")) and at.f_back:
            packages.append(str(module).partition(".")[0])
            at = at.f_back
        habit = PRINTS if "logging" in packages else habit
        caller = next((package for package in packages if package in ("torch", "balanced", "hydra")), None)
        through_torch = caller == "torch" and habit in OF_TORCH.values() and len(packages) <= 2  # no deeper
        if caller is None or habit == READS or through_torch:
            self._note_here(frame, habit, final=habit not in (PRINTS, READS))

    def _on_op(self, op: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if self._paused or self._in_one_hot:
            return
        frame, tensors = sys._getframe(2), _tensors([*args, *kwargs.values()])
        if habit := habit_of_op(op, args, kwargs, tensors, self._device):
            self._note_here(frame, habit, final=op.namespace == "c10d")
        for storage in filter(None, map(_storage_of, written(op, args, kwargs))):
            self.writes_to_model |= storage in self._inside
            if where := self._outside.get(storage):
                self.wrote = True
                self._note_here(frame, f"writes to {where.path}, which is no buffer of the model", final=True)

    def _conclude(self) -> None:
        for (where, generator), before in zip(self._generators, self._states, strict=True):
            if _state_of(generator) != before:
                self._note(self._at(where, f"{DRAWS}, from {where.path}"))
        for (where, tensor), before in zip(self.state.tensors, self._gradients, strict=True):
            if _gradient_of(tensor) != before:
                self._note(self._at(where, f"gives a gradient to {where.path}, which is no weight of the model"))
        if changed := next(self.state.changes(), None):
            self.wrote = True
            self._note(self._at(changed, f"changes {changed.path}"))


def _tensors(arguments: list[Any]) -> list[Tensor]:
    lists = (each if isinstance(each, list | tuple) else [each] for each in arguments)
    return [each for values in lists for each in values if isinstance(each, Tensor)]


def _storage_of(tensor: Any) -> int:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return int(tensor.untyped_storage().data_ptr()) if dense else 0


def _gradient_of(tensor: Tensor) -> Any:
    grad = tensor.grad if tensor.is_leaf else None
    return None if grad is None else (id(grad), *torch_internals.versions([grad]))
