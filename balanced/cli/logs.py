"""Where the `balanced` logger writes during a command: the console, and a file in the run's folder."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from balanced.report.terminal import discard_output, encodable
from balanced.utils.errors import ReplicaWarning

log = logging.getLogger("balanced")


class _ConsoleHandler(logging.Handler):
    """Prints above the progress bar. Warnings and errors go to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        serious = record.levelno >= logging.WARNING
        stream = sys.stderr if serious else sys.stdout
        try:
            tqdm.write(encodable(f"{record.levelname.capitalize()}: " * serious + record.getMessage(), stream), stream)
            stream.flush()
        except BrokenPipeError:
            discard_output(stream)


class _FileHandler(logging.FileHandler):
    """A log file that warns once of a full disk, where logging's tracebacks would bury the run's own message."""

    _warned = False

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(error := sys.exc_info()[1], OSError):
            super().handleError(record)
        elif not self._warned:
            self._warned = True
            print(f"Warning: Cannot write {self.baseFilename}: {error.strerror}. It will lack lines.", file=sys.stderr)


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    """Send the log to `handler` and not to the root logger. A ReplicaWarning goes into the log too."""
    level, propagate, show_usually = log.level, log.propagate, warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if category is ReplicaWarning:
            log.warning("%s", message)
        else:
            show_usually(message, category, *where)

    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ReplicaWarning)
            warnings.showwarning = show  # type: ignore[assignment]
            yield
    finally:
        log.removeHandler(handler)
        with suppress(OSError):  # a full disk
            handler.close()
        log.setLevel(level)  # assigning it would leave the logger's cache of enabled levels
        log.propagate = propagate


def logging_to_console(level: int = logging.INFO) -> AbstractContextManager[None]:
    """Print the log's messages from `level` up."""
    return logging_to(_ConsoleHandler(level))


@contextmanager
def logging_to_file(folder: Path, rank: int) -> Iterator[None]:
    """Write the whole log to this rank's file in the run's folder."""
    handler = _FileHandler(folder / ("train.log" if rank == 0 else f"train_rank{rank}.log"), encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def on_thread_error(args: threading.ExceptHookArgs) -> None:
        # On a full disk TensorBoard's writer raises the error again in the run's thread, which reports it.
        if not (isinstance(args.exc_value, OSError) and type(args.thread).__module__.startswith("tensorboard.")):
            hook(args)

    hook, threading.excepthook = threading.excepthook, on_thread_error
    try:
        with logging_to(handler):
            yield
    finally:
        threading.excepthook = hook
