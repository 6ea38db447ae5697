"""The trainer's callbacks, and what happens when one cannot write."""

import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from balanced.report.terminal import discard_output
from balanced.utils.run_folder import cannot_write

if TYPE_CHECKING:
    from balanced.training.trainer import Trainer


class Callback:
    """An object that follows a run. It overrides the hooks that it needs."""

    def on_start(self, run: "Trainer") -> None:
        """Before the first step, also of a resumed run."""

    def on_step(self, step: int) -> None:
        """After each optimizer step, which the devices may still be working on."""

    def on_log(self, step: int, scalars: Mapping[str, float]) -> None:
        """With a step's figures, by TensorBoard tag."""

    def on_end(self, summary: Mapping[str, Any]) -> None:
        """When the run has finished, failed or been interrupted."""


def call_hook(callbacks: Iterable[Callback], hook: Callable[[Callback], None], folder: Path) -> None:
    """Call `hook` on each callback. A failure to write in `folder` becomes a RunError."""
    for callback in callbacks:
        try:
            hook(callback)
        except BrokenPipeError:  # Ctrl-C also ends a `tee` that reads our output, and the run has yet to save
            discard_output(sys.stdout)
        except OSError as error:  # a full disk shows here first
            raise cannot_write(f"the logs in {folder}", error) from None
