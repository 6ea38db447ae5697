"""The configuration's types and limits. The defaults are in conf/config.yaml."""

import copy
import difflib
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, TypeVar

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from balanced.optim.update import PRECISIONS, check_clip_norm
from balanced.replication.sync_batchnorm.layers import DEVICE0, POLICIES
from balanced.utils.capabilities import STRATEGIES
from balanced.utils.errors import SettingError, one_of, whole_number

T = TypeVar("T")
Node = dict[str, Any]  # what Hydra's `instantiate` takes
_DATA_PARTS = "train", "val", "collate"
log = logging.getLogger("balanced")


def _switch(name: str, value: Any, *also: str) -> None:
    if not isinstance(value, bool) and value not in also:
        raise SettingError(f"{name}={value!r} is not valid: use one of {', '.join(['true', 'false', *also])}.")


@dataclass(frozen=True)
class ParallelConfig:
    """The settings under `parallel`."""

    strategy: str
    devices: str | int | list[str | int]
    gpu0_bsz: int | str | None
    split: list[int] | None
    memory_limit: str | int | list[str | int] | None
    batchnorm: str
    reduction: str
    graphs: bool | str
    shard_optimizer: bool | str
    recover: bool
    timeout_s: float | None

    def __post_init__(self) -> None:
        one_of("parallel.strategy", self.strategy, tuple(STRATEGIES))
        one_of("parallel.batchnorm", self.batchnorm, (*POLICIES, DEVICE0))
        one_of("parallel.reduction", self.reduction, ("exact", "mean_of_means"))
        if self.gpu0_bsz not in (None, "auto"):
            whole_number("parallel.gpu0_bsz", self.gpu0_bsz, 0, ", null for an even split, or auto")
        _switch("parallel.graphs", self.graphs, "auto")
        _switch("parallel.shard_optimizer", self.shard_optimizer, "auto")
        _switch("parallel.recover", self.recover)
        seconds = self.timeout_s
        if seconds is not None and (type(seconds) not in (int, float) or not 0 < seconds < math.inf):
            raise SettingError(
                f"parallel.timeout_s={seconds!r} is not valid: use seconds above 0, or null for no limit."
            )


@dataclass(frozen=True)
class TrainerConfig:
    """The settings under `trainer`."""

    batch_size: int
    accumulate: int
    epochs: int | None
    max_steps: int | None
    precision: str
    compile: bool
    profile: bool
    clip_norm: float | None
    param_groups: list[Node]
    shuffle: bool
    workers: int
    log_every: int
    checkpoint_every: int | None
    keep_checkpoints: int
    check: bool = True  # the settings that earlier releases stored lack it

    def __post_init__(self) -> None:
        for name in "batch_size", "accumulate", "log_every", "keep_checkpoints":
            whole_number(f"trainer.{name}", getattr(self, name), 1)
        for name in "epochs", "max_steps", "checkpoint_every":
            if getattr(self, name) is not None:
                whole_number(f"trainer.{name}", getattr(self, name), 1, ", or null")
        if self.epochs is None and self.max_steps is None:
            raise SettingError("trainer.epochs=null and trainer.max_steps=null would never end: set one of them.")
        whole_number("trainer.workers", self.workers, 0)
        one_of("trainer.precision", self.precision, PRECISIONS)
        check_clip_norm("trainer.clip_norm", self.clip_norm)
        for name in "shuffle", "compile", "profile", "check":
            _switch(f"trainer.{name}", getattr(self, name))
        groups = self.param_groups
        if not isinstance(groups, list) or not all(isinstance(group, dict) and "match" in group for group in groups):
            raise SettingError(
                f"trainer.param_groups={groups!r} is not valid: use a list such as [{{match: '*.bias', lr: 0.1}}]."
            )


@dataclass(frozen=True)
class Config:
    """A run's settings, resolved and checked."""

    seed: int
    resume: str | None
    parallel: ParallelConfig
    trainer: TrainerConfig
    model: Node
    data: Node
    task: Node
    optimizer: Node
    scheduler: Node

    def __post_init__(self) -> None:
        if whole_number("seed", self.seed, 0) >= 2**63:
            raise SettingError(f"seed={self.seed} is too large: use a number below 2**63.")
        for part in "train", "val":
            if not isinstance(self.data, dict) or not isinstance(self.data.get(part), dict):
                raise SettingError(f"data.{part} is missing: give a dataset, as in {part}: {{_target_: mine.Rows}}.")


def suggestion(key: str, known: list[str]) -> str:
    """A hint for a misspelt `key`."""
    close = difflib.get_close_matches(key, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"The settings there are {', '.join(known)}."


def _typed(kind: type[T], values: Any, prefix: str) -> T:
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    if not isinstance(values, Mapping):
        raise SettingError(f"{prefix[:-1]}={values!r} is not valid: set its keys, as in {prefix}{names[1]}=...")
    if unknown := next((key for key in values if key not in names), None):
        hint = suggestion(f"{prefix}{unknown}", [prefix + name for name in names])
        raise SettingError(f"{prefix}{unknown}={values[unknown]!r} is not a setting. {hint}")
    required = (field.name for field in fields(kind) if field.default is MISSING)  # type: ignore[arg-type]
    if missing := next((name for name in required if name not in values), None):
        raise SettingError(f"{prefix}{missing} is missing: give it a value, or leave its default in place.")
    return kind(**values)


def _is_referred_to(composed: DictConfig, key: str) -> bool:
    """Whether an interpolation reads `data.KEY`: some other setting changes when that one does."""
    if HydraConfig.initialized():  # Hydra's own node, with the folder's name, is not part of `composed`
        folders = OmegaConf.to_yaml(HydraConfig.get().run) + OmegaConf.to_yaml(HydraConfig.get().sweep)
        if re.search(rf"\bdata\.{re.escape(str(key))}\b", folders):
            return True
    edited = copy.deepcopy(composed)
    OmegaConf.set_readonly(edited, False)
    edited.data[key] = "<another value>"
    try:
        before, after = (OmegaConf.to_container(each, resolve=True) for each in (composed, edited))
    except OmegaConfBaseException:
        return True
    assert isinstance(before, dict) and isinstance(after, dict)
    return before != after | {"data": after["data"] | {key: before["data"][key]}}


def unused_data_keys(composed: DictConfig) -> list[str]:
    """The keys under `data` that a run does not read and that no other setting refers to."""
    data: Any = OmegaConf.to_container(composed.data, resolve=True)

    def copied(key: str) -> bool:
        """A resolved file, or one with YAML anchors, has copies of a value where the references were."""
        forms = [{key: data[key]}, *([data[key]] if isinstance(data[key], dict) and data[key] else [])]
        return any(form.items() <= data[part].items() for form in forms for part in ("train", "val"))

    return [key for key in data if key not in _DATA_PARTS and not copied(key) and not _is_referred_to(composed, key)]


def warn_of_unused(keys: list[str]) -> None:
    """Warn of each key from `unused_data_keys`."""
    for key in keys:
        log.warning(
            "data.%s has no effect: a run reads only data.train, data.val and data.collate, and no setting refers "
            "to it. Remove it, or give it to the datasets, as in +data.train.%s=...",
            *(key, key),
        )


def parse(composed: DictConfig) -> Config:
    """Resolve every interpolation and check every value, once. Nothing downstream sees OmegaConf."""
    try:
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise SettingError(f"{error.full_key}: {str(error).splitlines()[0]}. Give it a value.") from None
    values["parallel"] = _typed(ParallelConfig, values.get("parallel"), "parallel.")
    values["trainer"] = _typed(TrainerConfig, values.get("trainer"), "trainer.")
    values.setdefault("scheduler", {})
    config = _typed(Config, values, "")
    if config.resume is None:  # stored settings may be resolved, and no longer show their references
        warn_of_unused(unused_data_keys(composed))
    return config
