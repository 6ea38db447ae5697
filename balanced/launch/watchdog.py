"""Ending a run that has stalled, and naming the rank or device that did it."""

import faulthandler
import json
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from balanced.comm.world import World
from balanced.launch import freeze_killer, torchrun
from balanced.utils.heartbeat import heartbeat

IF_SLOW = "If steps are that slow, raise parallel.timeout_s."
_TICK_S = 0.25
_SILENT_S = 5.0  # a rank whose watchdog has said nothing for this long is frozen
_GRACE_S = 10.0  # past the timeout, so that a verdict comes before the backstop
_VERDICT, _FROZEN = "watchdog/verdict", "watchdog/frozen"


class Status(NamedTuple):
    tick: int
    stalled_s: float
    task: str | None
    waiting: bool
    where: str


def blame(statuses: Sequence[Status | None], silent: Sequence[int], timeout: float) -> str | None:
    """Who stalled, or None if those who wait are waiting for a rank that is still getting on."""

    def who(rank: int, status: Status) -> str:
        return f"Rank {rank} ({status.where})" if len(statuses) > 1 else status.where[0].upper() + status.where[1:]

    if silent:
        return f"Rank {', '.join(map(str, silent))} is frozen: its process does not answer"
    heard = {rank: status for rank, status in enumerate(statuses) if status}
    stuck = [f"{who(r, s)} stalled in {s.task}" for r, s in heard.items() if not s.waiting and s.stalled_s > timeout]
    if stuck:
        return "; ".join(stuck)
    if len(heard) == len(statuses) and all(s.waiting and s.stalled_s > timeout for s in heard.values()):
        return "All ranks are waiting for each other, which points to the links between them (try `balanced doctor`)"
    return None


def _compiling() -> bool:
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code.co_name in ("compile_inner", "compile_fx_inner", "_compile_fx_inner") for frame in frames)


class _Watchdog(threading.Thread):
    def __init__(self, timeout: float, world: World, where: str, stacks: Path, report: Callable[[str], None]) -> None:
        super().__init__(name="balanced-watchdog", daemon=True)
        self._limit, self._world, self._where, self._stacks, self._report = timeout, world, where, stacks, report
        self._store = world.store.clone() if world.size > 1 else None  # a connection that no collective holds up
        self._heard: dict[int, tuple[int | None, int]] = {}  # a rank's last tick, and ours when we first saw it
        self.done = threading.Event()

    @property
    def _timeout(self) -> float:
        return min(self._limit, heartbeat.patience)

    def run(self) -> None:
        beats, stalled, tick = -1, 0.0, 0
        if self._store is not None:
            with suppress(RuntimeError):
                self._store.set(f"watchdog/process/{self._world.rank}", torchrun.own_process())
        while not self.done.wait(_TICK_S):
            tick += 1
            # Ticks, not the clock: a run that was suspended as a whole has not stalled.
            resting = (heartbeat.task is None and not heartbeat.waiting) or (stalled > 0 and _compiling())
            stalled = 0.0 if resting or heartbeat.beats != beats else stalled + _TICK_S
            beats = heartbeat.beats
            status = Status(
                tick,
                stalled,
                heartbeat.task,
                heartbeat.waiting,
                ", ".join(heartbeat.working.copy().values()) or self._where,
            )
            with suppress(RuntimeError):  # the store is gone, and so is whoever would listen
                if verdict := self._judge(status):
                    self._end(verdict)

    def _judge(self, own: Status) -> str | None:
        store = self._store
        if store is None:
            return blame([own], [], self._timeout)
        store.set(f"watchdog/{self._world.rank}", json.dumps(own))
        if store.check([_VERDICT]):
            return str(store.get(_VERDICT).decode())
        if own.stalled_s <= max(self._timeout - _SILENT_S, 0):
            self._heard.clear()
            return None
        keys = [f"watchdog/{rank}" for rank in range(self._world.size)]
        statuses = [Status(*json.loads(store.get(key))) if store.check([key]) else None for key in keys]
        for rank, status in enumerate(statuses):
            last = None if status is None else status.tick
            if rank not in self._heard or self._heard[rank][0] != last:
                self._heard[rank] = last, own.tick
        silent = [rank for rank, (_, seen) in self._heard.items() if (own.tick - seen) * _TICK_S >= _SILENT_S]
        if own.stalled_s > self._timeout and (verdict := blame(statuses, silent, self._timeout)):
            store.set(_FROZEN, json.dumps(silent))
            return str(store.compare_set(_VERDICT, "", verdict).decode())  # the first verdict stands
        return None

    def _end(self, verdict: str) -> None:
        with suppress(OSError):
            self._stacks.parent.mkdir(exist_ok=True)
            with self._stacks.open("w") as file:
                faulthandler.dump_traceback(file)
        frozen = self._frozen()  # now, while the store is still there
        if self._store is not None:
            time.sleep(4 * _TICK_S)  # the other ranks write their stacks meanwhile
        advice = heartbeat.advice or IF_SLOW
        try:
            self._report(
                f"{verdict} (no progress for {self._timeout:g} s). "
                f"The stacks are in {self._stacks.with_name('stacks*.txt')}. {advice}"
            )
            for process in frozen:
                torchrun.kill_if_sibling(process)
        finally:
            os._exit(1)  # the stalled thread cannot be unwound

    def _frozen(self) -> list[str]:
        if (store := self._store) is not None:
            with suppress(RuntimeError):
                keys = [f"watchdog/process/{rank}" for rank in json.loads(store.get(_FROZEN))]
                return [store.get(key).decode() for key in keys if store.check([key])]
        return []


def _keep_backstop(timeout: float, outside: freeze_killer.FreezeKiller | None, done: threading.Event) -> None:
    """For a stall that holds the interpreter. It has its own thread, as the watchdog's may be waiting for the store."""
    while not done.is_set():
        seconds = min(timeout, heartbeat.patience) + _GRACE_S
        if outside is not None:
            outside.expect(seconds, unless_busy=heartbeat.task is None)
        elif heartbeat.task is None:
            faulthandler.cancel_dump_traceback_later()
        else:
            faulthandler.dump_traceback_later(seconds, exit=True, file=2)
        done.wait(_TICK_S)
    if outside is not None:
        outside.close()
    faulthandler.cancel_dump_traceback_later()


def _suspend(number: int, frame: Any) -> None:
    faulthandler.cancel_dump_traceback_later()  # it goes by the clock
    os.kill(os.getpid(), signal.SIGSTOP)


@contextmanager
def handling(handlers: Mapping[str, Any]) -> Iterator[None]:
    """Signal handlers by name, where the system has that signal and this is the main thread."""
    usable = threading.current_thread() is threading.main_thread()
    numbers = {getattr(signal, name): handler for name, handler in handlers.items() if usable and hasattr(signal, name)}
    before = {number: signal.signal(number, handler) for number, handler in numbers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def watched(
    timeout: float | None, world: World, where: str, folder: Path, report: Callable[[str], None]
) -> Iterator[None]:
    """If `pulse` stands still for `timeout` seconds, `report` why and end the process."""
    if timeout is None:
        yield
        return
    heartbeat.beat(None)
    stacks = folder / ("stacks.txt" if world.size == 1 else f"stacks_rank{world.rank}.txt")
    dog = _Watchdog(timeout, world, where, stacks, report)
    outside = freeze_killer.FreezeKiller(world.rank) if world.size > 1 and freeze_killer.AVAILABLE else None
    backstop = threading.Thread(target=_keep_backstop, args=(timeout, outside, dog.done), daemon=True)
    dog.start()
    backstop.start()
    try:
        # A rank inside a collective would run the handler only after the run is continued, and stop then.
        with handling({} if outside else {"SIGTSTP": _suspend}):
            yield
    finally:
        dog.done.set()
        backstop.join()
        dog.join()
