"""Checks of the settings that several datasets share."""

from pathlib import Path
from typing import Any


def check_part(part: str) -> None:
    if part not in ("train", "val"):
        raise ValueError(f"part={part!r} must be train or val")


def check_count(setting: str, value: Any, least: int = 1) -> None:
    if type(value) is not int or value < least:
        raise ValueError(f"{setting}={value!r} must be a whole number of {least} or more")


def check_switch(setting: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{setting}={value!r} must be true or false")


def existing(setting: str, value: Any, wanted: str) -> Path:
    """`value` as a path. It may be a number: Hydra reads a folder called 2024 as one."""
    if value is None or value == "":
        raise ValueError(f"{setting} is not set: give {wanted}")
    path = Path(str(value)).expanduser()
    if not path.exists():
        raise ValueError(f"{setting}={value} does not exist (looked for {path.absolute()}): give {wanted}")
    return path
