"""A clock for the watchdog that stands still until a test moves it, so that a busy machine is never taken for a stall.

The ranks of a run share it through files in their working folder. It cannot be uninstalled: use it in a child process.
"""

import os
import threading
from functools import cache
from pathlib import Path

import torch.distributed as dist

from balanced.utils.heartbeat import heartbeat
from tests.support.processes import until

_FOLDER = Path("clock")
_real_wait = threading.Event.wait
_slow_here = False


def _read(name):
    """Milliseconds. They are a file's size, which no reader can find half written."""
    path = _FOLDER / name
    return path.stat().st_size if path.exists() else 0


def _write(name, milliseconds):
    (_FOLDER / name).touch()
    os.truncate(_FOLDER / name, milliseconds)


@cache
def install():
    """From now on the watchdog's thread sleeps by this clock."""
    _FOLDER.mkdir(exist_ok=True)
    alarm = f"alarm{dist.get_rank() if dist.is_initialized() else 0}"

    def wait(event, timeout=None):
        if threading.current_thread().name != "balanced-watchdog" or timeout is None:
            return _real_wait(event, timeout)
        _write(alarm, due := _read("now") + round(1000 * timeout))
        while not _real_wait(event, 0.005):
            if _slow_here or heartbeat.waiting:  # a rank's real work takes no time
                if _read("released"):
                    return _real_wait(event, timeout)
                if _read("now") >= due:
                    return False
        return True

    threading.Event.wait = wait


def spend(seconds):
    """Let that time pass, tick by tick, with every rank's watchdog keeping up."""
    global _slow_here
    alarms = [f"alarm{rank}" for rank in range(dist.get_world_size() if dist.is_initialized() else 1)]
    _slow_here, end = True, _read("now") + round(1000 * seconds)
    while True:
        until(lambda: min(map(_read, alarms)) > _read("now"))
        if _read("now") >= end:
            break
        _write("now", min(end, *map(_read, alarms)))
    _slow_here = False


def release():
    """Let the clock run in real time, for a process that is about to hang. Without `install` it does nothing."""
    global _slow_here
    if _FOLDER.exists():
        _slow_here = True
        _write("released", 1)
