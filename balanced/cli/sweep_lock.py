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
    """The lock that tells jobs whether their sweep still wants them. It is pickled with each job."""

    path: Path | None = None  # None unless the launcher is local
    owner: int | None = None  # the sweep's process, if it has workers that wait for more jobs

    def acquire(self, config: DictConfig, stack: ExitStack) -> None:
        """Under a local launcher, hold the lock and take SIGINT and SIGTERM until `stack` closes."""
        launcher = str(config.hydra.launcher.get("_target_")).rpartition(".")[2]
        if sys.platform == "linux" and launcher in _LOCAL:
            self.owner = os.getpid() if launcher == "JoblibLauncher" else None
            handle, name = tempfile.mkstemp(prefix="balanced-sweep-")
            stack.callback(os.close, handle)
            stack.callback(self.cancel)
            fcntl.flock(handle, fcntl.LOCK_EX)
            self.path = Path(name)
            stack.enter_context(signals.stopping_gracefully(lambda _: self.cancel(), self.is_cancelled))
            done = threading.Event()
            threading.Thread(target=done.wait, daemon=True).start()  # it takes the signals, so the handlers still run
            stack.callback(done.set)
            stack.enter_context(signals.sparing_children())

    @contextmanager
    def running_job(self) -> Iterator[None]:
        """Around a job. A worker whose sweep was killed ends after it, or it would wait for the next."""
        with _in_a_job:
            if self.owner not in (None, os.getpid()):
                signals.exit_once_orphaned(self.owner, _in_a_job)
            yield

    def cancel(self) -> None:
        """Ask every job to save and stop, and those that are queued not to start."""
        if self.path is not None:
            self.path.unlink(missing_ok=True)

    def is_cancelled(self) -> bool:
        """Whether the sweep was cancelled, or its process has died."""
        if self.path is None:
            return False
        try:
            with self.path.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except FileNotFoundError:
            return True
        self.cancel()  # the sweep's process was killed
        return True
