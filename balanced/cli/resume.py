"""`resume=FOLDER`: the run's stored settings, with the new overrides on top.

Hydra gets the stored settings as a primary config, in which each part is a group's option. So it applies overrides and
swaps groups by its own rules, and reads no YAML file that the new command line does not name.
"""

import argparse
import copy
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import resources
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import env_override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from balanced.cli.compose import STORED, compose_again, importing_from, quoted, user_config_dirs
from balanced.cli.stored_run import HYDRA_CONFIG, OVERRIDES, UNRESOLVED, StoredRun, entries, read_stored
from balanced.training.config import unused_data_keys, warn_of_unused
from balanced.utils.errors import SettingError

_CONF = Path(str(resources.files("balanced.conf")))
RESUMED, _TYPED = "_resumed", "_typed"
# A new value for one of these voids the shares and limits that were typed for the old layout.
_VOIDS = {
    "parallel.devices": ("parallel.split", "parallel.memory_limit"),
    "parallel.gpu0_bsz": ("parallel.split",),
    "parallel.split": ("parallel.gpu0_bsz",),
}
log = logging.getLogger("balanced")


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _group(override: str, dirs: Sequence[str]) -> str | None:
    """The config group that an override picks from, if it sets no single value."""
    name = _key(override).partition("@")[0]
    is_group = any(Path(folder, name).is_dir() for folder in (str(_CONF), *dirs)) and "={" not in override
    return name if is_group and "." not in name and not name.startswith("hydra") else None


def _is_repeat(override: str, run: StoredRun) -> bool:
    """A choice or a deletion that the stored settings hold already, as when the first command is typed again."""
    repeated = override.lstrip("+") in [old.lstrip("+") for old in run.overrides]
    return repeated and ("." not in _key(override) or override.startswith("~")) and _key(override) != "resume"


def _adapted(override: str, given: Sequence[str], dirs: Sequence[str]) -> str:
    """`override` with the `+` that it now needs: the stored settings hold every added key, and no defaults list."""
    group = _group(override, dirs)
    if group is None:
        return f"+{override}" if override.startswith("+") and override[1] != "+" and "." in _key(override) else override
    listed = _key(override) in _groups() or ("/" in group and group.partition("/")[0] in map(_key, given))
    return override if listed or override[0] in "+~" else f"+{override}"


def _defaults() -> Any:
    return OmegaConf.to_container(OmegaConf.load(_CONF / "config.yaml"))


def _groups() -> list[str]:
    return [group for entry in _defaults()["defaults"] if isinstance(entry, dict) for group in entry]


def _kept_overrides(run: StoredRun, given: Sequence[str]) -> tuple[list[str], set[str]]:
    """The run's overrides that the new ones leave in force, and the keys of those that they void."""
    changed = {_key(override) for override in given if override not in run.overrides}
    void = {key for name in changed for key in _VOIDS.get(name, ())} & set(map(_key, run.overrides))
    dropped, swapped = {"resume", *map(_key, given), *void}, changed - {"parallel"}
    return [o for o in run.overrides if _key(o) not in dropped and _key(o).partition(".")[0] not in swapped], void


@contextmanager
def _registered(run: StoredRun, given: Sequence[str], dirs: Sequence[str]) -> Iterator[list[str]]:
    """Put the stored settings in Hydra's store. Yields overrides that keep the user's choices above an experiment."""
    kept, void = _kept_overrides(run, given)
    stored, typed, primary = OmegaConf.create(run.settings), OmegaConf.create(), _defaults()
    for key in void:
        OmegaConf.update(stored, key, None)
    for override in given:
        if "/" in (group := _group(override, dirs) or ""):  # such as model/backbone=large
            OmegaConf.update(stored, group.replace("/", "."), {}, merge=False)
    settings: Any = OmegaConf.to_container(stored)
    for key in map(_key, kept):
        with suppress(KeyError):  # it was deleted, or lies in a list
            if "." in key or not isinstance(settings[key], dict):
                OmegaConf.update(typed, key, _at(settings, key))
    options = {group: settings.pop(group) for group in _groups() if group in settings}
    primary["parallel"] |= options["parallel"]  # its options name a strategy and no more
    options["parallel"] = {"strategy": primary["parallel"].pop("strategy")}
    listed = [{g: STORED for g in entry if g in options} or entry for entry in primary["defaults"]]
    position = next(i for i, entry in enumerate(listed) if "override " in str(entry))  # Hydra wants those last
    primary["defaults"] = [*listed[:position], _TYPED, *listed[position:]]
    primary["hydra"]["searchpath"] = [f"file://{folder}" for folder in dirs]
    store = ConfigStore.instance()
    before = {name: copy.copy(store.repo.get(name)) for name in (f"{RESUMED}.yaml", f"{_TYPED}.yaml", *options)}
    try:
        store.store(RESUMED, OmegaConf.merge(primary, settings))
        store.store(_TYPED, typed, package="_global_")
        for group, node in options.items():
            store.store(STORED, node, group)
        yield [f"{key}={STORED}" for key in map(_key, kept) if key in options]
    finally:  # a sweep goes on composing from its first folder's, and a later run must find none
        store.repo = {name: entry for name, entry in (store.repo | before).items() if entry is not None}


def _at(settings: Any, key: str) -> Any:
    """The value of a dotted key, unresolved."""
    for name in key.split("."):
        settings = entries(settings)[name]
    return settings


def _folders(value: str) -> list[Path]:
    if (folder := Path(value.strip("'\"")).expanduser()).is_dir():
        return [folder]
    with suppress(HydraException):  # Hydra will report it
        if (override := OverridesParser.create().parse_overrides([f"resume={value}"])[0]).is_discrete_sweep():
            return [Path(str(getattr(each, "text", each))).expanduser() for each in override.sweep_iterator()]
    return []


@contextmanager
def resuming(arguments: Sequence[str]) -> Iterator[list[str]]:
    """Rewrite a command line with `resume=` for Hydra. A sweep's overrides are checked against its first folder."""
    resume = next((argument for argument in reversed(arguments) if argument.startswith("resume=")), "")
    folders = _folders(value) if (value := resume.removeprefix("resume=")) else []
    runs: list[StoredRun] = []
    for folder in folders:
        try:
            runs += filter(None, [read_stored(folder)])
        except SettingError:
            if len(folders) == 1:  # in a sweep its own job will say so, and the others go on
                raise
    if len(folders) == 1:
        arguments = [f"resume={quoted(folders[0].as_posix())}" if each == resume else each for each in arguments]
    if not runs:
        yield list(arguments)
        return
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn")
    options, rest = parser.parse_known_args(arguments)
    if options.config_name not in (None, runs[0].hydra.get("job", {}).get("config_name", options.config_name)):
        raise SettingError(
            f"--config-name={options.config_name} cannot replace the settings of {resume}: "
            "leave it out, and give what should change as overrides."
        )
    # The first command may be given again, as torchrun does, when its --config-dir is gone.
    named = [Path(path).absolute().as_posix() for path in [options.config_dir] if path and Path(path).is_dir()]
    dirs = list(dict.fromkeys([*named, *(folder for run in runs for folder in run.config_dirs)]))
    given = [each for each in rest if not all(_is_repeat(each, run) for run in runs)]
    with _registered(runs[0], given, dirs):
        adapted = [_adapted(each, given, dirs) if "=" in each and each[0] != "-" else each for each in given]
        yield [f"--config-name={RESUMED}", *(f"--config-dir={folder}" for folder in named), *adapted]


def resumed_settings(run: StoredRun, folder: Path) -> tuple[DictConfig, dict[str, str]]:
    """The configuration of a resumed job, and the Hydra files to write to its folder."""
    hydra = HydraConfig.get()
    given = [override for override in hydra.overrides.task if not _is_repeat(override, run)]
    dirs = list(dict.fromkeys([*user_config_dirs(), *run.config_dirs]))
    with _registered(run, given, dirs) as kept:
        composed = compose_again(RESUMED, [*kept, *(_adapted(each, given, dirs) for each in given)])
    with flag_override(composed, "struct", False):
        own: Any = OmegaConf.to_container(composed.pop("hydra").runtime)
    composed.resume = str(folder)
    if not run.cwd.samefile(hydra.runtime.cwd):
        for key in map(_key, given):
            if key.partition(".")[0] not in ("parallel", "trainer", "resume"):
                with suppress(KeyError):
                    typed = _at(OmegaConf.to_container(composed), key) if not _group(key, dirs) else None
                    if (anchored := _anchored(typed, Path(hydra.runtime.cwd))) != typed:
                        OmegaConf.update(composed, key, anchored)
    if named := {key.split(".")[1] for key in map(_key, given) if key.startswith("data.")}:
        with suppress(OmegaConfBaseException, KeyError, TypeError, AttributeError):  # `parse` will say what is wrong
            warn_of_unused([key for key in unused_data_keys(composed) if key in named])
    record: Any = run.hydra or OmegaConf.to_container(hydra)
    choices = {group: option for group, option in own["choices"].items() if option not in (None, STORED)}
    record["runtime"] |= {
        "cwd": str(run.cwd),
        "output_dir": str(folder.resolve()),
        "choices": run.hydra.get("runtime", {}).get("choices", {}) | choices,
        "config_sources": [{"path": path, "schema": "file", "provider": "command-line"} for path in dirs],
    }
    records = {
        UNRESOLVED: composed,
        OVERRIDES: [*_kept_overrides(run, given)[0], *given],
        HYDRA_CONFIG: {"hydra": record},
    }
    return composed, {name: OmegaConf.to_yaml(content) for name, content in records.items()}


def _anchored(value: Any, cwd: Path) -> Any:
    """A path that was typed in `cwd`, made absolute, as the job works in another folder."""
    if isinstance(value, list):
        return [_anchored(each, cwd) for each in value]
    return str(cwd / value) if isinstance(value, str) and value and os.path.exists(cwd / value) else value  # noqa: PTH110


@contextmanager
def working_as(run: StoredRun) -> Iterator[None]:
    """Work in the folder and with the `hydra.job.env_set` of the run's first command."""
    hydra, before = HydraConfig.get(), Path.cwd()
    variables = run.hydra.get("job", {}).get("env_set", {}) | dict(hydra.job.env_set)
    if not run.cwd.samefile(hydra.runtime.cwd):
        log.info("Working in %s, where this run's modules and relative paths are.", run.cwd)
        with flag_override(hydra.runtime, "readonly", False):  # type: ignore[arg-type]
            hydra.runtime.cwd = str(run.cwd)  # for hydra.utils.to_absolute_path
        os.chdir(run.cwd)
    try:
        with env_override(variables), importing_from(str(run.cwd)):
            yield
    finally:
        os.chdir(before)
