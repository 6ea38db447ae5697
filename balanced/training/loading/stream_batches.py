"""The batches of an iterable dataset. Every rank reads all of it, and keeps its own rows of each batch."""

import hashlib
import logging
import pickle
import sys
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from balanced.comm.world import World
from balanced.core.split import Splitter
from balanced.training.checkpoint.files import storable
from balanced.training.checkpoint.fingerprint import content
from balanced.training.loading.batches import BatchSource
from balanced.training.loading.loader import PREFETCH, Loader
from balanced.training.loading.packed import Packed, pack
from balanced.training.loading.reader_process import read_ahead
from balanced.training.loading.source import Source, listed
from balanced.training.loading.stream import Place, Reading, Stream, StreamBatch
from balanced.utils.errors import SampleError
from balanced.utils.heartbeat import heartbeat

_BEHIND = 4  # batches that are kept beside those in workers: for the next step, a retry and a checkpoint
_LONG_PASS = 10_000  # batches
log = logging.getLogger("balanced")


def _digest(samples: Packed, count: int | None = None) -> str:
    return hashlib.blake2b(content([samples[i] for i in samples.positions[:count]]), digest_size=16).hexdigest()


class StreamBatches(BatchSource):
    """A stream's batches. `source` holds its first samples, from a reading of their own."""

    def __init__(self, stream: Stream, source: Source, epochs: int | None = 1, max_steps: int | None = None) -> None:
        self.source, self.epochs, self.max_steps = source, epochs, max_steps
        self.batch_size, self.seed, self.samples = stream.batch_size, stream.seed, None
        with suppress(TypeError, NotImplementedError):
            self.samples = len(source.dataset.stream) or None
        self._stream, self._workers, self._said = stream, 0, set[str]()
        self._ends: list[int] = []  # the step at which each complete epoch ended
        self._lengths: list[int] = []  # and its number of samples
        self._recent: dict[int, StreamBatch] = {}  # by step
        self._reading: Reading | None = None
        self._next = 0  # the step whose batch `_reading` gives next
        self._resumed: dict[int, Mapping[str, Any]] = {}  # by step: a checkpoint's note of the batch before it

    def epoch(self, step: int) -> int:
        return bisect_right(self._ends, step)

    def samples_of(self, step: int) -> str:
        epoch = self.epoch(step)
        start = (step - (self._ends[epoch - 1] if epoch else 0)) * self.batch_size
        return listed(range(start, min([start + self.batch_size, *self._lengths[epoch : epoch + 1]])))

    def loader(self, step: int, world: World, splitter: Splitter, workers: int, pin: bool) -> Loader:
        self._workers, steps = workers, range(step, self.max_steps or sys.maxsize)
        return Loader(replace(self.source, dataset=()), self, steps, world, splitter, workers, pin)

    def first(self, count: int, most_bytes: float | None = None) -> Source:
        return replace(self.source, dataset=self._stream.head(self._stream.make(), count, most_bytes))

    def signature(self) -> str:
        return _digest(self.source.dataset, self.batch_size)

    def state_dict(self, step: int) -> dict[str, Any]:
        epoch = self.epoch(step)
        stream = {"ends": self._ends[:epoch], "lengths": self._lengths[:epoch], "last_batch": self._note(step)}
        return {"samples": None, "batch_size": self.batch_size, "seed": self.seed, "shuffle": False, "stream": stream}

    def load_state_dict(self, state: Mapping[str, Any], step: int) -> None:
        self._ends, self._lengths = list(state["stream"]["ends"]), list(state["stream"]["lengths"])
        self._resumed = {step: state["stream"]["last_batch"]}

    def close(self) -> None:
        if self._reading is not None:
            self._reading.close()
        self._reading = None

    def batches(self, start: int, stop: int) -> Iterator[tuple[int, Packed]]:
        """Each step from `start` to before `stop` or the end, with its samples."""
        if not start:  # each pass of an evaluation is a new reading
            self.close()
            self._recent, self._ends, self._lengths = {}, [], []
        for step in range(start, stop):
            if self.is_last(step):
                break
            if step not in self._recent:
                self._read(step)
            yield step, self._recent[step].samples

    def _read(self, step: int) -> None:
        if self._reading is None or self._next != step:
            self.close()
            self._reading = self._after(step) if step else self._open(Place())
        self._next = -1  # after an error the reading is over
        if (batch := next(self._reading, None)) is None:
            raise SampleError(f"{self.source.name} gave no sample for step {step + 1}: it is not the stream it was.")
        self._recent[step], self._next = batch, step + 1
        self._recent.pop(step - PREFETCH * self._workers - _BEHIND, None)
        if batch.ends_epoch:
            self._ends.append(step + 1)
            self._lengths.append(batch.samples.positions.stop)
        self._warn_of(batch, step)

    def _open(self, start: Place) -> Reading:
        return read_ahead(self._stream, start, self.epochs) if self._workers else self._stream.read(start, self.epochs)

    def _note(self, step: int) -> Mapping[str, Any] | None:
        """The place of the last batch of `step` steps, and its digest, by which a resume tests where it has come to."""
        if not step or step in self._resumed:
            return self._resumed.get(step)
        (epoch, position, state), samples, _ = self._recent[step - 1]
        return {"epoch": epoch, "position": position, "state": self._storable(state), "digest": _digest(samples)}

    def _storable(self, pickled: bytes | None) -> Any:
        if pickled is None:
            return None
        try:
            return storable(pickle.loads(pickled))
        except pickle.UnpicklingError:
            self._warn_once(
                "The state_dict of %s holds objects that torch.load(weights_only=True) refuses, so checkpoints leave "
                "it out, and a resume will skip ahead. Return numbers, texts and tensors, in lists and dicts."
            )
            return None

    def _after(self, step: int) -> Reading:
        """A reading that has just given the last batch of `step` steps, by the quickest way that leads to it."""
        name, note = self.source.name, self._note(step)
        assert note is not None
        epoch, position = note["epoch"], note["position"]
        starts = [] if note["state"] is None else [Place(epoch, position, pack(note["state"]))]
        starts += [Place(epoch)] if epoch and hasattr(self.source.dataset, "set_epoch") else []
        for start in starts:
            try:
                reading, batch = self._skip(start, epoch, position)
                if batch and batch.ends_epoch == self.ends_epoch(step) and _digest(batch.samples) == note["digest"]:
                    return reading
                reading.close()
            except SampleError as error:
                log.info("%s", error)
            if start.state is not None:
                log.info("The state_dict of %s does not lead back to the same samples, as with a shuffle buffer.", name)
        reading, batch = self._skip(Place(), epoch, position)
        if batch is None or batch.ends_epoch != self.ends_epoch(step):
            reading.close()
            raise SampleError(
                f"{name} has changed: its epoch {epoch + 1} does not end where it did. Put the old data back, or "
                "start a new run from these weights with init_from."
            )
        if _digest(batch.samples) != note["digest"]:
            log.warning(
                "%s now gives other samples for step %d than the run trained on, so some may be repeated and others "
                "left out. The data has changed, or the stream draws from a generator that has no seed.",
                *(name, step),
            )
        return reading

    def _skip(self, start: Place, epoch: int, position: int) -> tuple[Reading, StreamBatch | None]:
        """A reading from `start` that has just given the batch at this epoch and position, if there is one."""
        if skipped := sum(self._lengths[start.epoch : epoch]) + position - start.position:
            log.info("Skipping ahead in %s: reading %s samples again.", self.source.name, f"{skipped:,}")
        for batch in (reading := self._open(start)):
            heartbeat.beat(f"skipping ahead in {self.source.name}")
            if batch.place[:2] >= (epoch, position):
                return reading, batch if batch.place[:2] == (epoch, position) else None
        return reading, None

    def _warn_of(self, batch: StreamBatch, step: int) -> None:
        length = batch.samples.positions.stop
        if not step and _digest(batch.samples) != self.signature():
            self._warn_once(
                "%s starts with other samples each time that it is built, so ranks and a resumed run will not agree "
                "on them. Give its generators a seed."
            )
        if batch.ends_epoch and self.samples not in (None, length):
            self._warn_once(
                f"%s has the length {self.samples:,}, and gave {length:,} samples. All are used, but a schedule "
                "follows the length, and ends with it."
            )
        elif self.is_last(step + 1) and step + 1 < (self.total_steps or 0) and self._stream.resumable:
            self._warn_once(
                f"%s ends after {step + 1} steps with trainer.epochs={self.epochs}, before trainer.max_steps="
                f"{self.max_steps}, which a schedule follows. With trainer.epochs=null it is read again and again."
            )
        if step == _LONG_PASS and self.total_steps is None and not self._ends:
            way_out = "set trainer.max_steps and trainer.eval_every" if self._stream.resumable else "give it an end"
            self._warn_once(f"%s has not ended after {length:,} samples. If it never does, {way_out}.")

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning(message, self.source.name)
