"""Checkpoint files: writing, pruning, and finding the newest that is whole."""

import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from balanced import tree
from balanced.errors import SettingError
from balanced.training.folder import CHECKPOINTS, write_whole

FORMAT = 1
BEST = "best.pt"
log = logging.getLogger("balanced")


def on_host(value: Any) -> Any:
    """A state dict on the CPU. Tied weights stay one tensor."""
    known: dict[Any, Tensor] = {}

    def move(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or tensor.is_cpu:
            return tensor.cpu()
        key = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in known:
            known[key] = tensor.cpu()
        return known[key]

    return tree.map_tensors(move, value)


def save(path: Path, value: Any) -> None:
    write_whole(path, lambda file: torch.save(value, file))


def _numbered(folder: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in folder.glob(f"{CHECKPOINTS}/step_*.pt") if path.stem[5:].isdecimal()]
    return sorted(found, key=lambda path: int(path.stem[5:]), reverse=True)


def write(folder: Path, state: Mapping[str, Any], *, numbered: bool, best: bool, keep: int) -> None:
    whole = {"format": FORMAT, **state}
    if best:
        save(folder / CHECKPOINTS / BEST, whole)
    if numbered:
        save(folder / CHECKPOINTS / f"step_{state['step']:08d}.pt", whole)
        for old in _numbered(folder)[keep:]:
            old.unlink()


def _read(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # torch.load checks no checksum
        if archive.testzip() is not None:
            raise ValueError("a checksum is wrong")
    state = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(state, dict) or not isinstance(state.get("format"), int):
        raise ValueError("it is not a checkpoint")
    return state


def newest(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """None if the run ended before its first checkpoint."""
    damaged = []
    for path in [*_numbered(folder), *folder.glob(f"{CHECKPOINTS}/{BEST}")]:
        try:
            state = _read(path)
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


def set_aside_later(folder: Path, step: int) -> None:
    """Checkpoints past the resumed one are damaged. Pruning must not take them for the newest."""
    for partial in folder.glob(f"{CHECKPOINTS}/.*.partial"):  # of a write that was killed
        partial.unlink()
    for path in _numbered(folder):
        if int(path.stem[5:]) > step:
            path.replace(path.with_suffix(".damaged"))
