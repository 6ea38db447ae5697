"""Checkpoint files: writing, pruning, and finding the newest that is whole."""

import io
import logging
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from balanced.utils import pytree
from balanced.utils.errors import SettingError
from balanced.utils.run_folder import CHECKPOINTS, write_whole

FORMAT = 2  # adds `frozen`, for weights that `model` lacks. A checkpoint that has them all is of format 1.
BEST = "best.pt"
log = logging.getLogger("balanced")


def plain(value: Any) -> Any:
    """NumPy's numbers as Python's. A schedule that calls np.cos leaves them, and `weights_only` refuses them."""
    if isinstance(value, np.generic):
        return value.item()
    parts = pytree.children(value)
    return pytree.rebuild(value, {key: plain(part) for key, part in parts.items()}) if parts else value


def storable(state: Any) -> Any:
    """A user's state as a checkpoint can hold it. Raises `pickle.UnpicklingError` if it could not be loaded again."""
    torch.save(state := plain(state), file := io.BytesIO())
    torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    return state


def save(path: Path, value: Any) -> None:
    """`torch.save`, atomically."""
    write_whole(path, lambda file: torch.save(value, file))


def _numbered(folder: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in folder.glob(f"{CHECKPOINTS}/step_*.pt") if path.stem[5:].isdecimal()]
    return sorted(found, key=lambda path: int(path.stem[5:]), reverse=True)


def write(folder: Path, state: Mapping[str, Any], *, numbered: bool, best: bool, keep: int) -> Path:
    """Write a checkpoint as the best, as its step's, or as both, and prune old ones. Returns one of the files."""
    whole = {"format": 2 if "frozen" in state else 1, **state}
    path = folder / CHECKPOINTS / BEST
    if best:
        save(path, whole)
    if numbered:
        save(path := path.with_name(f"step_{state['step']:08d}.pt"), whole)
        for old in _numbered(folder)[keep:]:
            old.unlink()
    return path


def refusal(path: Path) -> str | None:
    """Why `weights_only` would not load this file, though it is whole."""
    with suppress(Exception):  # then it is not whole
        if names := sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path)):
            return (
                f"{path} holds {', '.join(names)}, which torch.load(weights_only=True) refuses. To resume from it, "
                "pass them to torch.serialization.add_safe_globals in the module of your model or scheduler."
            )
    return None


def _read(path: Path, mmap: bool = False) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # torch.load checks no checksum
        if archive.testzip() is not None:
            raise ValueError("a checksum is wrong")
    if why := refusal(path):
        raise SettingError(f"resume: {why}")
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise ValueError("it is not a checkpoint")
    return state


def newest(folder: Path, mmap: bool = False) -> tuple[Path, dict[str, Any]] | None:
    """The newest checkpoint that is whole, with its path. None if the run ended before its first.

    With `mmap` its tensors are read as they are used, so a rank that needs only its shards holds no more.
    """
    damaged = []
    for path in [*_numbered(folder), *folder.glob(f"{CHECKPOINTS}/{BEST}")]:
        try:
            state = _read(path, mmap)
        except SettingError:
            raise
        except Exception as error:  # damage shows as almost any exception
            damaged.append(f"{path.name} is damaged ({str(error).splitlines()[0][:80] if str(error) else 'cut short'})")
            continue
        if state["format"] > FORMAT:
            raise SettingError(
                f"resume: {path} has format {state['format']}, and this release reads up to {FORMAT}. Upgrade balanced."
            )
        if damaged:
            log.warning("%s: going on from %s.", "; ".join(damaged), path.name)
        return path, state
    if damaged:
        raise SettingError(f"resume={folder} has no usable checkpoint: {'; '.join(damaged)}. Start a new run.")
    return None


def best(folder: Path) -> dict[str, Any] | None:
    """The best checkpoint, which may be of a later step than the one that a run resumes from."""
    with suppress(Exception):  # missing or damaged
        state = _read(folder / CHECKPOINTS / BEST, mmap=True)
        return state if state["format"] <= FORMAT else None
    return None


def set_aside_later(folder: Path, step: int) -> None:
    """Rename the checkpoints past the resumed `step`: they are damaged, and pruning would keep them as the newest."""
    for partial in folder.glob(f"{CHECKPOINTS}/.*.partial"):  # of a write that was killed
        partial.unlink()
    for path in _numbered(folder):
        if int(path.stem[5:]) > step:
            path.replace(path.with_suffix(".damaged"))
