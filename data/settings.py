"""Checks of the settings that several datasets share."""

from pathlib import Path
from typing import Any

from balanced.utils.errors import one_of


def check_part(part: str) -> None:
    """Refuse a `part` other than train or val."""
    one_of("part", part, ("train", "val"))


def existing(setting: str, value: Any, wanted: str) -> Path:
    """`value` as a path. It may be a number: Hydra reads a folder called 2024 as one."""
    if value is None or value == "":
        raise ValueError(f"{setting} is not set: give {wanted}")
    path = Path(str(value)).expanduser()
    if not path.exists():
        raise ValueError(f"{setting}={value} does not exist (looked for {path.absolute()}): give {wanted}")
    return path
