"""TensorBoard's event files. Its own reader checks every byte in Python, which is too slow for many runs."""

import re
import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from balanced.utils.errors import RunError

Curve = dict[int, float]  # by step
_HEAD, _TAIL = 12, 4  # a record is its length, a checksum, the event and another checksum


def event_files(folder: Path) -> list[Path]:
    """A run's event files: any that say why it ended, then its log, oldest first."""
    return sorted(folder.glob("*events.out.tfevents.*"))  # the time comes next in the name


def _records(data: bytes) -> Iterator[tuple[bytes, Any]]:
    """Each record and its event. A killed run may leave half a record at the end, which is dropped."""
    start = 0
    while start + _HEAD <= len(data):
        end = start + _HEAD + struct.unpack_from("<Q", data, start)[0] + _TAIL
        if end > len(data):
            return
        yield data[start:end], Event.FromString(data[start + _HEAD : end - _TAIL])
        start = end


def read_curves(folder: Path, tags: Collection[str]) -> tuple[dict[str, Curve], list[str]]:
    """The curves, and the names of the files that could be read only in part."""
    curves: dict[str, Curve] = {tag: {} for tag in tags}
    # A scalar's encoding ends in its four bytes. Searching for it is much faster than visiting every value.
    starts = {Summary.Value(tag=tag, simple_value=0).SerializeToString()[:-4]: curves[tag] for tag in tags}
    scalar = re.compile(b"(%b)(....)" % b"|".join(map(re.escape, starts)), re.DOTALL)
    damaged = []
    for path in event_files(folder):
        try:
            for record, event in _records(path.read_bytes()):
                for start, value in scalar.findall(record):
                    starts[start][event.step] = struct.unpack("<f", value)[0]
        except (OSError, DecodeError):
            damaged.append(path.name)
    return curves, damaged


def rewind(folder: Path, step: int, replaced: Collection[str]) -> set[str]:
    """Prepare the log for a run that goes on after `step`. Returns the tags that have a point at that step.

    Later points go, as their steps are taken again. So do the `replaced` tags: TensorBoard believes
    the first settings and status that it reads, and would show a run that failed once as failed for ever.
    """
    present: set[str] = set()
    for path in event_files(folder):
        try:
            data, kept = path.read_bytes(), []
            with suppress(DecodeError):  # TensorBoard stops reading there too
                for record, event in _records(data):
                    values = event.summary.value
                    if event.step <= step and not any(value.tag in replaced for value in values):
                        kept.append(record)
                        present.update(value.tag for value in values if event.step == step)
            if sum(map(len, kept)) < len(data):
                partial = folder / ".log.partial"  # TensorBoard would read any name with "tfevents" in it
                partial.write_bytes(b"".join(kept))
                partial.replace(path)
        except OSError as error:
            raise RunError(f"Cannot update {path}: {error.strerror}. Mend that, then resume again.") from None
    return present
