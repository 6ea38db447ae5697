"""`resume=FOLDER` needs no other setting: the run's own command line comes first, then the new one."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from balanced.app.compose import quoted
from balanced.errors import SettingError
from balanced.training.folder import HYDRA

OVERRIDES, HYDRA_CONFIG = f"{HYDRA}/overrides.yaml", f"{HYDRA}/hydra.yaml"
_LAYOUT = {"parallel.devices", "parallel.gpu0_bsz", "parallel.split"}
_CONFIG_DIR = ("--config-dir", "-cd")


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def merged(stored: Sequence[str], given: Sequence[str]) -> list[str]:
    """The stored overrides that the new ones leave standing."""
    new = {_key(override): override for override in given}
    dropped = {"resume", *new}
    if _LAYOUT & set(new):  # shares and limits were meant for the old layout
        dropped |= {"parallel.split", "parallel.memory_limit"} if "parallel.devices" in new else set()
        dropped |= {"parallel.split", "parallel.gpu0_bsz"} if set(new) & (_LAYOUT - {"parallel.devices"}) else set()
    swapped = {key for key, override in new.items() if "." not in key and key != "parallel" and override not in stored}
    return [o for o in stored if _key(o) not in dropped and _key(o).partition(".")[0] not in swapped]


def stored_settings(folder: Path, given: Sequence[str]) -> tuple[list[str], list[str]]:
    """The run's overrides that `given` leaves standing, and its --config-dir."""
    stored, config_dirs = [], []
    try:
        stored = merged(yaml.safe_load((folder / OVERRIDES).read_bytes()), given)
        sources = yaml.safe_load((folder / HYDRA_CONFIG).read_bytes())["hydra"]["runtime"]["config_sources"]
        config_dirs = [s["path"] for s in sources if s["provider"] == "command-line" and Path(s["path"]).is_dir()]
    except (FileNotFoundError, NotADirectoryError):
        pass  # only the checkpoints were kept, and the command line must say it all
    except (OSError, yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise SettingError(
            f"resume={folder}: the settings in {folder / HYDRA} cannot be read. "
            "Remove that folder, and give the run's settings on the command line."
        ) from None
    return stored, config_dirs


def with_stored_overrides(arguments: Sequence[str]) -> list[str]:
    """For one folder. In a sweep over several, each job adds those of its own."""
    position = next((i for i, argument in enumerate(arguments) if argument.startswith("resume=")), None)
    if position is None:
        return list(arguments)
    value = arguments[position].removeprefix("resume=")
    folder = Path(value.strip("'\"")).expanduser()
    if not folder.is_dir():
        return list(arguments)
    stored, config_dirs = stored_settings(folder, arguments)
    told = any(argument.startswith(_CONFIG_DIR) for argument in arguments)
    options = [] if told else [f"--config-dir={path}" for path in config_dirs]
    return [*options, *arguments[:position], *stored, f"resume={quoted(folder.as_posix())}", *arguments[position + 1 :]]
