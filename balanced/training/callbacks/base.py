"""What a callback is, and what it is given."""

from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor, nn

HOOKS = "on_start", "on_step", "on_log", "on_evaluation", "on_end"


class Run:
    """One callback's view of the run.

    Attributes:
        step: The optimizer steps taken.
        epoch: The epochs completed.
        total_steps: The run's length. None for a stream with no length and no `trainer.max_steps`.
        folder: The run's folder.
        is_main: Whether this process is rank 0. Only that one should write files.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Any,
        folder: Path,
        is_main: bool,
        before_edit: Callable[[], None],
        make_whole: Callable[[], None],
    ) -> None:
        self.step = self.epoch = 0
        self.total_steps: int | None = None
        self.folder, self.is_main = folder, is_main
        self._model, self._task, self._before_edit = model, task, before_edit
        self._make_whole, self.requests = make_whole, Requests()

    @property
    def model(self) -> nn.Module:
        """The bare model, on this process's first device. What is done to it reaches all devices.

        Under `parallel=fsdp` it is on the host, where its weights are collected for the length of this call.
        """
        self._make_whole()
        self.requests.has_model = True
        self._hand_out()
        return self._model

    @property
    def task(self) -> Any:
        """The task. An attribute that is set on it holds from the next step, on all devices."""
        self._hand_out()
        return self._task

    def log(self, name: str, value: float | Tensor) -> None:
        """Log a number at this step, under the tag `name`. Rank 0's counts."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"run.log takes a tag and a number, as in run.log('my/weight', 0.5), but got {name!r}")
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.detach().clone()  # it is read with the next log entry, so that the host does not wait now
        elif not isinstance(value, Real):
            raise TypeError(f"run.log({name!r}, ...) takes one number, but got {value!r}")
        self.requests.logged.append((self.step, name, value))

    def stop(self) -> None:
        """End the run on every rank after this step, with a last evaluation and a checkpoint."""
        self.requests.stop = True

    def _hand_out(self) -> None:
        self.requests.may_edit = True
        self._before_edit()


class Requests:
    """What a callback has asked of the trainer through its `Run`."""

    def __init__(self) -> None:
        self.logged: list[tuple[int, str, float | Tensor]] = []
        self.stop = False
        self.may_edit = False  # for good, as it may have kept the model or the task
        self.has_model = False  # likewise, for the model alone


class Callback:
    """The base of the built-in callbacks. A user's needs none: any object with some of these methods will do."""

    def on_start(self, run: Run) -> None:
        """Before the first step, also of a resumed run."""

    def on_step(self, run: Run) -> None:
        """After each optimizer step, which the devices may still be working on."""

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        """With the figures of `run.step`, by TensorBoard tag."""

    def on_evaluation(self, run: Run, metrics: Mapping[str, float]) -> None:
        """With the validation set's loss and metrics, by name."""

    def on_end(self, run: Run) -> None:
        """When the run has finished, failed or been interrupted. summary.json says which."""
