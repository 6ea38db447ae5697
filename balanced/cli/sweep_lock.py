"""Stopping a sweep whose launcher runs the jobs in other processes of this machine.

Such a launcher kills its workers on a signal, before they have saved, or leaves them training. So they are kept from
seeing signals, and each job watches a file that the sweep's own process holds locked for as long as it wants them.
"""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from omegaconf import DictConfig

from balanced.launch import signals

if sys.platform == "linux":
    import fcntl

_LOCAL = "JoblibLauncher", "LocalLauncher"  # jobs on Slurm are meant to outlive the command
_in_a_job = threading.Lock()


@dataclass
class SweepLock:
    """It travels with each job. It holds nothing unless `tie` found a local launcher."""

    path: Path | None = None
    employer: int | None = None  # the sweep's process, if it has workers that wait for more jobs

    def tie(self, config: DictConfig, stack: ExitStack) -> None:
        launcher = str(config.hydra.launcher.get("_target_")).rpartition(".")[2]
        if sys.platform == "linux" and launcher in _LOCAL:
            self.employer = os.getpid() if launcher == "JoblibLauncher" else None
            handle, name = tempfile.mkstemp(prefix="balanced-sweep-")
            stack.callback(os.close, handle)
            stack.callback(self.cut)
            fcntl.flock(handle, fcntl.LOCK_EX)
            self.path = Path(name)
            stack.enter_context(signals.stopping_gracefully(lambda _: self.cut(), self.is_cut))
            done = threading.Event()
            threading.Thread(target=done.wait, daemon=True).start()  # it takes the signals, so the handlers still run
            stack.callback(done.set)
            stack.enter_context(signals.sparing_children())

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """Around a job. A worker whose sweep was killed ends after it, or it would wait for the next."""
        with _in_a_job:
            if self.employer not in (None, os.getpid()):
                signals.exit_once_orphaned(self.employer, _in_a_job)
            yield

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
