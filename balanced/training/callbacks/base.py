"""Whoever follows a run, such as the console and TensorBoard, and what happens when they cannot write."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from balanced.utils.run_folder import cannot_write

if TYPE_CHECKING:
    from balanced.training.trainer import Trainer


class Callback(Protocol):
    def started(self, run: "Trainer") -> None: ...

    def stepped(self, step: int) -> None: ...

    def logged(self, step: int, scalars: Mapping[str, float]) -> None: ...

    def ended(self, summary: Mapping[str, Any]) -> None: ...


def tell(callbacks: Iterable[Callback], news: Callable[[Callback], None], folder: Path) -> None:
    for callback in callbacks:
        try:
            news(callback)
        except BrokenPipeError:  # Ctrl-C also ends a `tee` that reads our output, and the run has yet to save
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())
        except OSError as error:  # a full disk shows here first
            raise cannot_write(f"the logs in {folder}", error) from None
