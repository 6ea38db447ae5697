"""The watchdog's backstop: a process beside each rank, which kills the rank if it is stopped or never frees the GIL.

No other rank can be relied on for that: all can freeze at once, and torchrun cannot see that a worker is frozen.
This file is also that process's script, and runs without site-packages.
"""

import faulthandler
import math
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))
from balanced.launch.signals import blocked, is_parent

AVAILABLE = os.name == "posix"
SIGNAL_NAME = "SIGVTALRM"  # no launcher uses it, and it leaves no core file
_TICK_S = 0.25
_DUMP_S = 2.0  # for the rank to print its stacks, before SIGKILL


class FreezeKiller:
    """A rank's handle on the process that kills it when its keep-alive messages stop."""

    def __init__(self, rank: int) -> None:
        faulthandler.register(signal.Signals[SIGNAL_NAME], file=2, chain=True)
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(rank)]
        # So that a signal to the whole process group spares it, but for Ctrl-Z.
        with blocked(signal.valid_signals() - {signal.SIGTSTP}):
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        os.set_blocking(self._pipe.fileno(), False)

    def expect(self, seconds: float, *, unless_busy: bool = False) -> None:
        """Have this rank killed unless it calls again within `seconds`, or with `unless_busy` is using the CPU."""
        with suppress(OSError):
            self._pipe.write(f"{seconds},{unless_busy:d}\n".encode())

    def close(self) -> None:
        """End the killer's process."""
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        faulthandler.unregister(signal.Signals[SIGNAL_NAME])


def _cpu_time(pid: int) -> object:
    """The main thread's processor time. Where that cannot be read, a value that never repeats."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/task/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:13]
    return object()


def _wait_for_freeze(pid: int) -> bool:
    """True once the rank is frozen, False once it has ended: its loader workers may still hold the pipe open then."""
    limit, unless_busy, silent, work = math.inf, 0.0, 0.0, object()
    while is_parent(pid):
        if select.select([0], [], [], _TICK_S)[0]:
            if not (lines := os.read(0, 2**20).split()):
                break
            (limit, unless_busy), silent = map(float, lines[-1].split(b",")), 0.0
        elif unless_busy and work != (work := _cpu_time(pid)):
            silent = 0.0
        elif (silent := silent + _TICK_S) > limit:  # ticks, not the clock: the whole run may have been suspended
            return True
    return False


def _kill_if_frozen(pid: int, rank: int) -> None:
    if not _wait_for_freeze(pid):
        return
    with suppress(OSError):
        os.write(2, f"The stacks of rank {rank}, which is frozen and is being ended:\n".encode())
    with suppress(ProcessLookupError):
        os.kill(pid, signal.Signals[SIGNAL_NAME])
        os.kill(pid, signal.SIGCONT)  # a stopped process would not get it
        end = time.monotonic() + _DUMP_S
        while is_parent(pid):
            if time.monotonic() > end:
                os.kill(pid, signal.SIGKILL)
                break
            time.sleep(0.02)


if __name__ == "__main__":
    _kill_if_frozen(*map(int, sys.argv[1:]))
