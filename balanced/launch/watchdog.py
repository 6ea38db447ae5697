"""Hang detection: a thread that ends a run whose heartbeat has stalled, and names the rank or device at fault."""

import faulthandler
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from balanced.comm.world import World
from balanced.launch import freeze_killer, signals
from balanced.utils.heartbeat import heartbeat
from balanced.utils.torch_internals import any_thread_compiling

IF_SLOW = "If steps are that slow, raise parallel.timeout_s."
_TICK_S = 0.25
_SILENT_S = 5.0  # a rank whose watchdog has said nothing for this long is frozen
_GRACE_S = 10.0  # past the timeout, so that a verdict comes before the backstop
_VERDICT = "watchdog/verdict"


class Status(NamedTuple):
    """What one rank's watchdog publishes to the others at each tick."""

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
    known = {rank: status for rank, status in enumerate(statuses) if status}
    stuck = [f"{who(r, s)} stalled in {s.task}" for r, s in known.items() if not s.waiting and s.stalled_s > timeout]
    if stuck:
        return "; ".join(stuck)
    if len(known) == len(statuses) and all(s.waiting and s.stalled_s > timeout for s in known.values()):
        return "All ranks are waiting for each other, which points to the links between them (try `balanced doctor`)"
    return None


class _Watchdog(threading.Thread):
    """The thread that reads this process's heartbeat and, through the store, the other ranks' statuses."""

    def __init__(self, timeout: float, world: World, where: str, stacks: Path, report: Callable[[str], None]) -> None:
        super().__init__(name="balanced-watchdog", daemon=True)
        self._limit, self._world, self._where, self._stacks, self._report = timeout, world, where, stacks, report
        self._store = world.store.clone() if world.size > 1 else None  # a connection that no collective holds up
        self._last_seen: dict[int, tuple[int | None, int]] = {}  # a rank's last tick, and ours when we first saw it
        self.done = threading.Event()

    @property
    def _timeout(self) -> float:
        return min(self._limit, heartbeat.patience)

    def run(self) -> None:
        beats, stalled, tick = -1, 0.0, 0
        while not self.done.wait(_TICK_S):
            tick += 1
            # Ticks, not the clock: a run that was suspended as a whole has not stalled.
            exempt = (heartbeat.task is None and not heartbeat.waiting) or (stalled > 0 and any_thread_compiling())
            stalled = 0.0 if exempt or heartbeat.beats != beats else stalled + _TICK_S
            beats = heartbeat.beats
            where = ", ".join(heartbeat.working.copy().values()) or self._where
            status = Status(tick, stalled, heartbeat.task, heartbeat.waiting, where)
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
            self._last_seen.clear()
            return None
        keys = [f"watchdog/{rank}" for rank in range(self._world.size)]
        statuses = [Status(*json.loads(store.get(key))) if store.check([key]) else None for key in keys]
        for rank, status in enumerate(statuses):
            last = None if status is None else status.tick
            if rank not in self._last_seen or self._last_seen[rank][0] != last:
                self._last_seen[rank] = last, own.tick
        silent = [rank for rank, (_, seen) in self._last_seen.items() if (own.tick - seen) * _TICK_S >= _SILENT_S]
        if own.stalled_s > self._timeout and (verdict := blame(statuses, silent, self._timeout)):
            return str(store.compare_set(_VERDICT, "", verdict).decode())  # the first verdict stands
        return None

    def _end(self, verdict: str) -> None:
        with suppress(OSError):
            self._stacks.parent.mkdir(exist_ok=True)
            with self._stacks.open("w") as file:
                faulthandler.dump_traceback(file)
        if self._store is not None:
            time.sleep(4 * _TICK_S)  # the other ranks write their stacks meanwhile
        advice = heartbeat.advice or IF_SLOW
        try:
            self._report(
                f"{verdict} (no progress for {self._timeout:g} s). "
                f"The stacks are in {self._stacks.with_name('stacks*.txt')}. {advice}"
            )
        finally:
            os._exit(1)  # the stalled thread cannot be unwound


def _keep_backstop(timeout: float, killer: freeze_killer.FreezeKiller | None, done: threading.Event) -> None:
    """Renew the timer that ends a process stuck with the GIL. The watchdog's own thread may be waiting on the store."""
    while not done.is_set():
        seconds = min(timeout, heartbeat.patience) + _GRACE_S
        if killer is not None:
            killer.expect(seconds, unless_busy=heartbeat.task is None)
        elif heartbeat.task is None:
            faulthandler.cancel_dump_traceback_later()
        else:
            faulthandler.dump_traceback_later(seconds, exit=True, file=2)
        done.wait(_TICK_S)
    if killer is not None:
        killer.close()
    faulthandler.cancel_dump_traceback_later()


@contextmanager
def watched(
    timeout: float | None, world: World, where: str, folder: Path, report: Callable[[str], None]
) -> Iterator[None]:
    """Run the watchdog: if `heartbeat` stands still for `timeout` seconds, `report` why and end the process."""
    if timeout is None:
        yield
        return
    heartbeat.beat(None)
    stacks = folder / ("stacks.txt" if world.size == 1 else f"stacks_rank{world.rank}.txt")
    watchdog = _Watchdog(timeout, world, where, stacks, report)
    killer = freeze_killer.FreezeKiller(world.rank) if world.size > 1 and freeze_killer.AVAILABLE else None
    backstop = threading.Thread(target=_keep_backstop, args=(timeout, killer, watchdog.done), daemon=True)
    watchdog.start()
    backstop.start()
    try:
        # No handler in a rank: inside a collective it would run only once the run is continued, and stop it again.
        with nullcontext() if killer else signals.cancelling_dump_on_suspend():
            yield
    finally:
        watchdog.done.set()
        backstop.join()
        watchdog.join()
