"""Stopping a sweep whose launcher runs the jobs in other processes of this machine.

Such a launcher kills its workers on a signal, before they have saved, or leaves them training. So they are kept from
seeing signals, and each job watches a file that the sweep's own process holds locked for as long as it wants them.
"""

import os
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from balanced.training.launch import sparing_children
from balanced.training.watchdog import handling

if sys.platform == "linux":
    import fcntl

_LOCAL = "JoblibLauncher", "LocalLauncher"  # jobs on Slurm are meant to outlive the command


@dataclass
class Tether:
    """It travels with each job. It holds nothing unless `tie` found a local launcher."""

    path: Path | None = None

    def tie(self, config: DictConfig, stack: ExitStack) -> None:
        if sys.platform == "linux" and str(config.hydra.launcher.get("_target_")).rpartition(".")[2] in _LOCAL:
            handle, name = tempfile.mkstemp(prefix="balanced-sweep-")
            stack.callback(os.close, handle)
            stack.callback(self.cut)
            fcntl.flock(handle, fcntl.LOCK_EX)
            self.path = Path(name)
            stack.enter_context(handling({"SIGINT": self._on_signal, "SIGTERM": self._on_signal}))
            done = threading.Event()
            threading.Thread(target=done.wait, daemon=True).start()  # it takes the signals, so the handlers still run
            stack.callback(done.set)
            stack.enter_context(sparing_children())

    def _on_signal(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self.is_cut():
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self.cut()

    def cut(self) -> None:
        """Ask every job to save and stop, and those that are queued not to start."""
        if self.path is not None:
            self.path.unlink(missing_ok=True)

    def is_cut(self) -> bool:
        if self.path is None:
            return False
        try:
            with self.path.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except FileNotFoundError:
            return True
        self.cut()  # the sweep's process was killed
        return True
