"""Errors in loading and in validation. They leave the weights whole, so all ranks stop together and save first."""

import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from torch import OutOfMemoryError

from balanced.comm.world import World
from balanced.utils.errors import RunError, SettingError, explain

_PATIENCE_S = 60.0
Batches = Iterator[tuple[Any, int]]


def with_samples(error: BaseException, part: str, samples: str, world: World) -> Exception:
    """An error of the model or the task, with the batch's samples on its last line. Ours are left as they are."""
    if isinstance(error, RunError | SettingError | OutOfMemoryError):
        return error
    trace = explain(error, world.rank if world.size > 1 else None)
    return RunError(f"{trace}\n{part}: the error above came from the batch of {samples}.")


class Failures:
    """This rank's first such error, and whether any rank has had one."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.own: Exception | None = None
        self.any = False

    def note(self, error: Exception) -> None:
        """Record an error, unless there is one already."""
        self.own = self.own or error

    def agree(self) -> bool:
        """Whether any rank has failed. Every rank must call it."""
        if self.own is None or self._world.size == 1:
            self.any = self._world.agree([self.own is not None])[0]
            return self.any
        # The others never come if they wait for this rank inside the model, in a collective.
        agreeing = threading.Thread(target=self._world.agree, args=([True],), daemon=True)
        agreeing.start()
        agreeing.join(_PATIENCE_S)
        if agreeing.is_alive():
            raise self.own
        self.any = True
        return True

    def first(self) -> Exception | None:
        """The error to end the run with. Every rank must call it, and none returns before all have."""
        if self._world.size == 1:
            return self.own
        messages = self._world.gather(self.own and explain(self.own, self._world.rank))
        return next((RunError(message) for message in messages if message), None)

    def _next(self, batches: Batches) -> tuple[Any, int] | None:
        try:
            return next(batches, None)
        except Exception as error:
            self.note(error)
            return None

    def in_step(self, loader: Iterable[tuple[Any, int]]) -> Batches:
        """The batches until any rank fails, in loading one or in using it."""
        batches = iter(loader)
        while True:
            batch = None if self.own else self._next(batches)
            if self.agree() or batch is None:
                return
            yield batch

    def ahead(self, loader: Iterable[tuple[Any, int]]) -> Batches:
        """As `in_step`, with no collective of its own for each batch.

        A rank loads one batch ahead, and passes a failure on as a stop signal, in the step that it has yet to take.
        """
        batches = iter(loader)
        batch = self._next(batches)
        if self.agree():
            return
        while batch is not None:
            following = self._next(batches)
            if self.own and not self._world.stop_signal:
                self._world.stop_signal = signal.SIGTERM
            yield batch
            batch = following
