"""Weights without the rest of a run: for `init_from`, `balanced eval` and `balanced predict`."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from balanced.training.callbacks.weight_average import NAME as AVERAGE
from balanced.training.checkpoint import files
from balanced.utils.errors import SettingError
from balanced.utils.run_folder import CHECKPOINTS, MODEL

_SHOWN = 6
_WRAPPERS = "module.", "_orig_mod."  # the prefixes that DataParallel and torch.compile add to every key
log = logging.getLogger("balanced")


def evaluated_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's weights as its run evaluated them: averaged, under `trainer.ema`."""
    weights = checkpoint["model"]
    for name, average in checkpoint.get("callbacks", {}).get("states", {}).get(AVERAGE, {}).get("weights", {}).items():
        if name in weights:
            weights[name].copy_(average)  # in place, as tied weights are one tensor under several names
    return dict(weights)


def _read(setting: str, path: Path) -> Mapping[str, Any]:
    if path.is_dir():
        found = [each for each in (path / MODEL, path / CHECKPOINTS / files.BEST) if each.is_file()]
        if not found:
            raise SettingError(f"{setting} holds neither {MODEL} nor {CHECKPOINTS}/{files.BEST}: name a file in it.")
        path = found[0]
    if not path.is_file():
        raise SettingError(f"{setting} does not exist: give a run's folder, or a file that holds a state dict.")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damage shows as almost any exception
        raise SettingError(
            (files.refusal(path) and f"{setting} holds objects besides weights: save the model's state_dict() alone.")
            or f"{setting}: {path} is damaged, or no file of torch.save ({type(error).__name__}). Give another."
        ) from None
    if isinstance(state, Mapping) and "format" in state and "model" in state:
        return evaluated_weights(state)
    inner = [state[key] for key in ("state_dict", "model") if isinstance(state, Mapping) and key in state]
    state = inner[0] if inner and isinstance(inner[0], Mapping) else state
    if not isinstance(state, Mapping) or not any(isinstance(value, Tensor) for value in state.values()):
        raise SettingError(f"{setting} holds no state dict: save one with torch.save(model.state_dict(), FILE).")
    return state


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, Tensor) else None


def _listed(entries: list[str]) -> str:
    return ", ".join(entries[:_SHOWN]) + f" and {len(entries) - _SHOWN} more" * (len(entries) > _SHOWN)


def init_from(model: nn.Module, source: str, rebuilt: Mapping[str, Any]) -> None:
    """Load each tensor that fits, and name the others. Those in `rebuilt` need not be there."""
    setting, own = f"init_from={source}", model.state_dict()
    given = _read(setting, Path(str(source)).expanduser())
    for prefix in _WRAPPERS:
        if not own.keys() & given.keys():
            given = {str(key).removeprefix(prefix): value for key, value in given.items()}
    fitting = {key: value for key, value in given.items() if key in own and _shape(value) == _shape(own[key])}
    if not fitting:
        raise SettingError(
            f"{setting} has no tensor that fits this model: it has {_listed(list(map(str, given)))}, and the model "
            f"{_listed(list(own))}. Give the weights of the same model."
        )
    model.load_state_dict(fitting, strict=False)
    shaped = [f"{k} ({_shape(given[k])} there, {_shape(own[k])} here)" for k in own if k in given and k not in fitting]
    misfits = {
        "Of another shape, and left as they were built": shaped,
        "Missing there, and left as they were built": [key for key in own if key not in given and key not in rebuilt],
        "Not in this model": [str(key) for key in given if key not in own],
    }
    named = [f" {kind}: {_listed(keys)}." for kind, keys in misfits.items() if keys]
    log.log(
        logging.WARNING if named else logging.INFO, "%s: %d tensors loaded.%s", setting, len(fitting), "".join(named)
    )
    log.debug("All that did not fit: %s", misfits)
