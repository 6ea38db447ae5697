"""Runs in a process of their own, for tests that kill them. They are forked, as importing torch takes seconds."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from balanced.cli import main
from balanced.launch.spawn import process_context

DEADLINE_S = 240  # only so that a failing test ends: nothing is expected to take nearly as long


def _run(arguments, output, before):
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    multiprocessing.set_start_method(None, force=True)
    os.chdir(output.parent)
    with output.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if before:
        before()
    sys.exit(main(arguments))


def until(condition):
    """The first true value of `condition()`."""
    end = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.01)
    return value


def states(leader):
    """The live processes of a process group, each with its state: R runs, S sleeps and T is stopped."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, _, group = (path / "stat").read_text().rpartition(")")[2].split()[:3]
            if int(group) == leader and state != "Z":
                found[int(path.name)] = state
    return found


def members(leader):
    return list(states(leader))


class ChildRun:
    """`balanced train` in a process group of its own. Leaving the block kills what is left of it."""

    def __init__(self, folder, *overrides, before=None):
        self.folder, self._output = folder, folder.with_suffix(".out")
        arguments = ["train", *map(str, overrides), f"hydra.run.dir={folder}"]
        self.process = process_context().Process(target=_run, args=(arguments, self._output, before))
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with suppress(ProcessLookupError):
            self.signal_all(signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def signal_all(self, number):
        os.killpg(self.process.pid, number)

    def wait(self):
        self.process.join(DEADLINE_S)
        assert self.process.exitcode is not None, f"it hangs:\n{self.output}"
        return self.process.exitcode

    def wait_for(self, pattern):
        until(lambda: any(self.folder.glob(pattern)) or not self.process.is_alive())
        assert any(self.folder.glob(pattern)), self.output

    @property
    def output(self):
        return self._output.read_text()

    def members(self):
        return members(self.process.pid)
