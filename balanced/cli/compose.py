"""Hydra's command line, shared by every command that takes overrides."""

import logging
import re
import secrets
import shlex
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from balanced.cli.logs import logging_to_console
from balanced.cli.swept import resolve_suffix
from balanced.training.config import Config, parse, suggestion
from balanced.utils.capabilities import STRATEGIES
from balanced.utils.errors import SettingError

STORED = "_stored"  # in a resume, the option of each group that holds the run's own settings
_FLAGS = "-m", "--multirun", "-r", "--run", "--resolve", "-h", "--help", "--hydra-help"
_HYDRA_ERRORS = HydraException, OmegaConfBaseException, YAMLError
log = logging.getLogger("balanced")


def _run_label(_root_: DictConfig) -> str:
    """The run's name in TensorBoard, such as `balanced_gpu0-2`."""
    parallel = _root_.get("parallel")
    settings: Any = parallel if isinstance(parallel, DictConfig) else {}
    label = str(settings.get("strategy", "run"))
    if label not in STRATEGIES or STRATEGIES[label].honours("split"):
        if settings.get("split") is not None:
            label += f"_split-{settings['split']}"
        elif settings.get("gpu0_bsz") is not None:
            label += f"_gpu0-{settings['gpu0_bsz']}"
        else:
            label += "_even"
    return re.sub(r"\W+", "-", label).strip("-")[:60]


OmegaConf.register_new_resolver("run_label", _run_label, replace=True)
OmegaConf.register_new_resolver("_swept", resolve_suffix, replace=True)
# Cached, so that a sweep's jobs agree. It keeps apart runs that start in the same second.
OmegaConf.register_new_resolver("unique", lambda: secrets.token_hex(3), use_cache=True, replace=True)


def _explain(error: Exception) -> str:
    text = str(error).strip()
    if isinstance(error, OverrideParseException):
        return _unreadable(error.override, text.splitlines()[0])
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        if (group, option) == ("hydra/sweeper", "optuna"):
            return 'hydra/sweeper=optuna needs hydra-optuna-sweeper: pip install ".[search]" in the clone.'
        options = ", ".join(each for each in error.options if each != STORED)
        return f"{group}={option} does not exist: use one of {options}, or add yours with --config-dir."
    if match := re.match("Ambiguous value for argument '(.*)'", text):
        key, _, value = match[1].partition("=")
        return (
            f"{match[1]} holds a comma. For one text, type {_for_shell(f'{key}={quoted(value)}')}; "
            f"for a list, {_for_shell(f'{key}=[{value}]')}; for a sweep, add -m."
        )
    if match := re.match(r"Could not override '([^']+)'\.\s+To append to your config use (\S+)", text):
        key, siblings = match[1], _siblings(error.__cause__, match[1])
        hint = suggestion(key, siblings) if siblings else "See --help for the settings."
        if key.split(".")[0] not in ("parallel", "trainer", key):
            hint += f" To pass a new argument, write {match[2]}."
        return f"{match[2][1:]}: there is no such setting. {hint}"
    cause = f" {error.__cause__}" if error.__cause__ and str(error.__cause__) not in text else ""
    return " ".join((text.split("\nConfig search path")[0] + cause).split())


def _unreadable(override: str, reason: str) -> str:
    """The message for an override that Hydra's grammar refuses, with the quotes that would get it through."""
    key, equals, value = override.partition("=")
    if not equals or not re.fullmatch(r"[+~]*[\w./@-]+", key, re.ASCII):
        return (
            f"{override} is not an override: write key=value, with no space around the = and a key in ASCII. "
            "Put a value that holds spaces in quotes, as in \"data.path='my texts'\"."
        )
    if value.startswith(("[", "{")):
        return (
            f"{override} cannot be read ({reason}): check its brackets, and quote each odd item, as in "
            f"\"{key}=['a b','c']\". If it is one text, type {_for_shell(f'{key}={quoted(value)}')}"
        )
    each = f" For a sweep, quote each value: {_for_shell(key + '=' + ','.join(map(quoted, value.split(','))))}"
    return (
        f"{override} cannot be read, as Hydra takes such a value only in quotes. "
        f"Type it with both pairs: {_for_shell(f'{key}={quoted(value)}')}{each if ',' in value else ''}"
    )


def _for_shell(word: str) -> str:
    """`word` quoted: double quotes suit every shell, unless a POSIX one would expand something inside them."""
    return shlex.quote(word) if re.search(r'["$`!]|\\\\', word) else f'"{word}"'


def _siblings(cause: BaseException | None, key: str) -> list[str]:
    node, full_key = getattr(cause, "parent_node", None), getattr(cause, "full_key", None) or key
    prefix = full_key[: full_key.rfind(".") + 1]
    return [f"{prefix}{name!s}" for name in node if name != "hydra"] if isinstance(node, DictConfig) else []


def _options_last(arguments: Sequence[str]) -> list[str]:
    """Move options behind the overrides: Hydra's parser takes those only in one stretch."""
    overrides, options, rest = list[str](), list[str](), iter(arguments)
    for argument in rest:
        (options if argument.startswith("-") else overrides).append(argument)
        if argument.startswith("-") and "=" not in argument and not any(f.startswith(argument) for f in _FLAGS):
            options += islice(rest, 1)
    return overrides + options


def run_hydra(task: Callable[[DictConfig], Any], arguments: Sequence[str]) -> None:
    """Run `task` on each configuration that `arguments` compose. Mistakes in them raise a SettingError."""
    before, sys.argv = sys.argv, [sys.argv[0], *_options_last(arguments)]
    try:
        with env_override({"HYDRA_FULL_ERROR": "1"}):  # Hydra raises, and we report
            hydra.main(config_path="pkg://balanced.conf", config_name="config", version_base="1.3")(task)()
    except _HYDRA_ERRORS as error:
        raise SettingError(_explain(error)) from None
    except OSError as error:
        running = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
        if task.__code__ in running or not any(code.co_name == "mkdir" for code in running):
            raise
        raise SettingError(
            f"Cannot make the folder {error.filename}: {error.strerror}. "
            "Choose another with hydra.run.dir, or for a sweep with hydra.sweep.dir."
        ) from None
    finally:
        sys.argv = before


def compose_again(name: str, overrides: Sequence[str]) -> DictConfig:
    """Compose the config `name` inside a job, which a launcher may have put where Hydra is not set up."""
    ready = GlobalHydra.instance().is_initialized()
    try:
        with nullcontext() if ready else hydra.initialize_config_module("balanced.conf", version_base="1.3"):
            return hydra.compose(name, list(overrides), return_hydra_config=True)
    except _HYDRA_ERRORS as error:
        raise SettingError(_explain(error)) from None


def quoted(path: str) -> str:
    """`path` as a quoted value of an override, since it may hold what Hydra's grammar refuses."""
    return "'" + re.sub(r"(\\*)('|$)", lambda m: m[1] * 2 + (m[2] and "\\'"), path) + "'"


def compose_one(arguments: Sequence[str], command: Callable[[Config], int]) -> int:
    """Run `command` on the config that `arguments` compose, leaving no folder. With -m, return the worst status."""
    statuses = []

    def task(composed: DictConfig) -> None:
        with logging_to_console(), users_parts():
            statuses.append(command(parse(composed)))

    with tempfile.TemporaryDirectory() as scratch:
        elsewhere = [f"hydra.{kind}.dir={quoted(Path(scratch).as_posix())}" for kind in ("run", "sweep")]
        run_hydra(task, [*elsewhere, *arguments])
    return max(statuses, default=0)


def user_config_dirs() -> list[str]:
    """The folders given with `--config-dir`."""
    return [source.path for source in HydraConfig.get().runtime.config_sources if source.provider == "command-line"]


@contextmanager
def users_parts() -> Iterator[None]:
    """Let `_target_`s import from the folder that the command was given in, and warn of shadowed config files."""
    runtime = HydraConfig.get().runtime
    for group, option in runtime.choices.items():
        name = f"{group}/{option}.yaml"
        if (resources.files("balanced.conf") / name).is_file():
            for shadowed in (path for folder in user_config_dirs() if (path := Path(folder, name)).is_file()):
                log.warning(
                    "%s is not used: the built-in %s=%s comes first. Give yours another name.", shadowed, group, option
                )
    if not HydraConfig.get().verbose:
        logging.getLogger().setLevel(logging.WARNING)  # Hydra sets INFO, at which other libraries chatter
    with importing_from(runtime.cwd):
        yield


@contextmanager
def importing_from(folder: str) -> Iterator[None]:
    """Put `folder` first on `sys.path`."""
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def drop_if_empty(folder: Path) -> None:
    """Remove the empty output folder that Hydra makes even for a job that writes elsewhere, or nowhere."""
    for path in folder, folder.parent:
        if path == Path.cwd() or not re.fullmatch(r"[\d-]{8,}.*|\d+_.*", path.name):
            return
        try:
            path.rmdir()
        except OSError:
            return
