"""What the loggers for tracking services share."""

import importlib
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from balanced.utils.run_folder import CONFIG

_SAME = 1e-5  # steps that are taken again on other devices round differently


def client_library(name: str, environment: Mapping[str, str]) -> Any:
    """Import the library of the extra `name`, with defaults for the variables that it reads as it is imported."""
    for variable, value in environment.items():
        os.environ.setdefault(variable, value)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f'it needs {error.name}: pip install ".[{name}]" in the clone') from None


def stored_settings(folder: Path) -> dict[str, Any]:
    """The run's resolved settings."""
    settings: dict[str, Any] = yaml.safe_load((folder / CONFIG).read_bytes())
    return settings


def settings_to_send(folder: Path) -> dict[str, Any]:
    """The run's settings without the logger's own, which may hold a password."""
    return {key: value for key, value in stored_settings(folder).items() if key not in ("logger", "resume")}


def unsent(scalars: Mapping[str, float], sent: Mapping[str, float]) -> dict[str, float]:
    """What to send of a step's scalars, given those that were `sent` for it before a resume.

    No service takes a point back. So a step that gave the same results again is not repeated, and one that did not is.
    """
    results = [tag for tag in scalars if tag in sent and tag.startswith(("train/", "val/"))]
    pairs = [(scalars[tag], sent[tag]) for tag in results if not (math.isnan(scalars[tag]) and math.isnan(sent[tag]))]
    same = all(math.isclose(new, old, rel_tol=_SAME) for new, old in pairs)
    return {tag: value for tag, value in scalars.items() if not (same and tag in sent)}
