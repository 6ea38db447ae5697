"""A run's folder: who may write it, and files that are either whole or absent."""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from balanced.utils.errors import RunError, SettingError

SUMMARY_FORMAT = 1
SUMMARY, CONFIG, MODEL, CHECKPOINTS, HYDRA = "summary.json", "config.yaml", "model.pt", "checkpoints", ".hydra"
_LOCK = ".lock"
SUMMARY_KEYS = (
    *("status", "strategy", "devices", "virtual", "split", "accumulate", "steps", "train_loss", "val_loss"),
    *("val_accuracy", "val_samples", "samples_per_s", "peak_bytes", "memory_source", "imbalance"),
)
SOURCES = {"allocator": "the CUDA allocator", "tensors": "live tensor bytes"}  # of `memory_source`


def cannot_write(what: object, cause: OSError) -> RunError:
    """The error for a failed write, such as one to a full disk."""
    return RunError(
        f"Cannot write {what}: {cause.strerror}. What was saved before is intact. "
        "Make room, then go on with resume=RUN_FOLDER."
    )


def write_whole(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Replace `path` atomically and durably. On failure the old file stays."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise cannot_write(path, cause) from None
    finally:
        with suppress(OSError):
            partial.unlink()
    with suppress(OSError):  # not every system can sync a folder
        handle = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def write_text(path: Path, text: str) -> None:
    """`write_whole` for text."""
    write_whole(path, lambda file: file.write(text.encode()))


def write_settings(folder: Path, config: str, records: Mapping[str, str]) -> None:
    """Store a run's settings. The configuration goes last: a folder that has it can be resumed, with its records."""
    for name, text in {**records, CONFIG: config}.items():
        write_text(folder / name, text)


def _json_safe(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _json_safe(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_summary(folder: Path, summary: Mapping[str, Any]) -> None:
    """Write summary.json, with null for each key that is not given or not finite."""
    whole = {"format": SUMMARY_FORMAT, **dict.fromkeys(SUMMARY_KEYS), **summary}
    write_text(folder / SUMMARY, json.dumps(_json_safe(whole), indent=2) + "\n")


def read_summary(folder: Path) -> dict[str, Any]:
    """The contents of summary.json, or {} if there is none. Raises ValueError if it cannot be read."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
    except FileNotFoundError:
        return {}
    if not isinstance(summary, dict) or not isinstance(summary.get("format"), int):
        raise ValueError("it is not a run's summary")
    if summary["format"] > SUMMARY_FORMAT:
        raise ValueError(
            f"its format is {summary['format']}, and this release reads {SUMMARY_FORMAT}: upgrade balanced"
        )
    return summary


def mark_ended(folder: Path, status: str, error: str, defaults: Mapping[str, Any]) -> None:
    """Record the status and the error of a run that could not write its own last summary."""
    with suppress(RunError, ValueError):  # a full disk must not hide the first error
        write_summary(folder, {"steps": 0, **defaults, **read_summary(folder), "status": status, "error": error})


def has_results(folder: Path) -> bool:
    """Whether a run has left weights, a checkpoint or TensorBoard events in it."""
    return (folder / MODEL).exists() or any(folder.glob(f"{CHECKPOINTS}/*.pt")) or any(folder.glob("events.out.*"))


def check_resumable(folder: Path) -> None:
    """Refuse a `resume` that names no run's folder."""
    if not any((folder / name).exists() for name in (CONFIG, CHECKPOINTS)):
        raise SettingError(
            f"resume={folder} is not a run's folder: give the one that holds {CONFIG} and {CHECKPOINTS}/."
        )


@contextmanager
def held(folder: Path, resuming: bool) -> Iterator[None]:
    """Lock the folder for this run. The system drops the lock with the process, so a killed run leaves none."""
    if resuming:
        check_resumable(folder)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise SettingError(f"Another run is writing to {folder}: wait for it, or choose another folder.") from None
    except OSError as error:
        raise SettingError(f"Cannot write to {folder}: {error.strerror}. Mend that, or use another folder.") from None
    try:
        if not resuming and has_results(folder):
            raise SettingError(
                f"{folder} already holds a run's results: go on with resume={folder}, or choose another hydra.run.dir."
            )
        yield
    finally:
        lock.release()
