"""The configuration's types and limits. The defaults are in conf/config.yaml."""

import copy
import difflib
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields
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
_OPTIONAL_DATA_PARTS = "test", "sampler"  # users may have keys of their own by these names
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
    recompute: bool | str = "auto"  # the settings that earlier releases stored lack it

    def __post_init__(self) -> None:
        one_of("parallel.strategy", self.strategy, (*STRATEGIES, "auto"))
        one_of("parallel.batchnorm", self.batchnorm, (*POLICIES, DEVICE0))
        one_of("parallel.reduction", self.reduction, ("exact", "mean_of_means"))
        if self.gpu0_bsz not in (None, "auto"):
            whole_number("parallel.gpu0_bsz", self.gpu0_bsz, 0, ", null for an even split, or auto")
        _switch("parallel.graphs", self.graphs, "auto")
        _switch("parallel.shard_optimizer", self.shard_optimizer, "auto")
        _switch("parallel.recompute", self.recompute, "auto")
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
    # The settings that earlier releases stored lack these.
    check: bool = True
    eval_every: int | None = None
    monitor: str = "loss"
    monitor_mode: str | None = None
    patience: int | None = None
    ema: float | None = None
    chunked_loss: bool = True

    def __post_init__(self) -> None:
        for name in "batch_size", "accumulate", "log_every", "keep_checkpoints":
            whole_number(f"trainer.{name}", getattr(self, name), 1)
        for name in "epochs", "max_steps", "checkpoint_every", "eval_every", "patience":
            if getattr(self, name) is not None:
                whole_number(f"trainer.{name}", getattr(self, name), 1, ", or null")
        if self.epochs is None and self.max_steps is None:
            raise SettingError("trainer.epochs=null and trainer.max_steps=null would never end: set one of them.")
        whole_number("trainer.workers", self.workers, 0)
        one_of("trainer.precision", self.precision, PRECISIONS)
        check_clip_norm("trainer.clip_norm", self.clip_norm)
        for name in "shuffle", "compile", "profile", "check", "chunked_loss":
            _switch(f"trainer.{name}", getattr(self, name))
        if not isinstance(self.monitor, str) or not self.monitor:
            raise SettingError(f"trainer.monitor={self.monitor!r} is not valid: name a metric, such as accuracy.")
        if self.monitor_mode is not None:
            one_of("trainer.monitor_mode", self.monitor_mode, ("min", "max"))
        if self.ema is not None and (not isinstance(self.ema, float) or not 0 < self.ema < 1):
            raise SettingError(f"trainer.ema={self.ema!r} is not valid: use a decay between 0 and 1, such as 0.999.")
        groups = self.param_groups
        if not isinstance(groups, list) or not all(isinstance(group, dict) and "match" in group for group in groups):
            raise SettingError(
                f"trainer.param_groups={groups!r} is not valid: use a list such as [{{match: '*.bias', lr: 0.1}}]."
            )

    @property
    def monitored(self) -> str:
        """The name of the monitored metric. TensorBoard's tag for it is taken too."""
        return self.monitor.removeprefix("val/")

    @property
    def mode(self) -> str:
        """Whether the monitored metric is best at its `min` or its `max`."""
        return self.monitor_mode or ("min" if self.monitored == "loss" else "max")

    @property
    def by_least_loss(self) -> bool:
        """Whether the run monitors what it does by default."""
        return (self.monitored, self.mode) == ("loss", "min")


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
    init_from: str | None = None
    metrics: dict[str, Node] = field(default_factory=dict)
    callbacks: dict[str, Node] = field(default_factory=dict)
    logger: Node = field(default_factory=dict)
    debug: Node = field(default_factory=dict)
    own: Node = field(default_factory=dict)  # the user's top-level keys, which other settings refer to

    def __post_init__(self) -> None:
        for name in "metrics", "callbacks":
            if not isinstance(nodes := getattr(self, name), dict) or "_target_" in nodes:
                raise SettingError(f"{name}={nodes!r} is not valid: name each, as in +{name}.NAME._target_=mine.Mine.")
        if whole_number("seed", self.seed, 0) >= 2**63:
            raise SettingError(f"seed={self.seed} is too large: use a number below 2**63.")
        for part in "train", "val":
            if not isinstance(self.data, dict) or not isinstance(self.data.get(part), dict):
                raise SettingError(f"data.{part} is missing: give a dataset, as in {part}: {{_target_: mine.Rows}}.")

    def settings(self) -> dict[str, Any]:
        """All of it, laid out as in conf/config.yaml."""
        values = asdict(self)
        own: Node = values.pop("own")
        return {key: value for key, value in values.items() if value or key not in ("logger", "debug")} | own

    def data_part(self, name: str) -> Node | None:
        """`data.test` or `data.sampler`, if it names something to build."""
        return self.data[name] if _has_target(self.data.get(name)) else None


def _has_target(node: Any) -> bool:
    return isinstance(node, dict) and "_target_" in node


def suggestion(key: str, known: list[str]) -> str:
    """A hint for a misspelt `key`."""
    close = difflib.get_close_matches(key, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"The settings there are {', '.join(known)}."


def _typed(kind: type[T], values: Any, prefix: str) -> T:
    names = [each.name for each in fields(kind)]  # type: ignore[arg-type]
    if not isinstance(values, Mapping):
        raise SettingError(f"{prefix[:-1]}={values!r} is not valid: set its keys, as in {prefix}{names[1]}=...")
    if unknown := next((key for key in values if key not in names), None):
        hint = suggestion(f"{prefix}{unknown}", [prefix + name for name in names])
        raise SettingError(f"{prefix}{unknown}={values[unknown]!r} is not a setting. {hint}")
    required = (f.name for f in fields(kind) if f.default is f.default_factory is MISSING)  # type: ignore[arg-type]
    if missing := next((name for name in required if name not in values), None):
        raise SettingError(f"{prefix}{missing} is missing: give it a value, or leave its default in place.")
    return kind(**values)


def _is_referred_to(composed: DictConfig, key: Any, parent: str | None = None) -> bool:
    """Whether an interpolation reads `KEY` or `PARENT.KEY`: some other setting changes when that one does."""
    if HydraConfig.initialized():  # Hydra's own node, with the folder's name, is not part of `composed`
        folders = OmegaConf.to_yaml(HydraConfig.get().run) + OmegaConf.to_yaml(HydraConfig.get().sweep)
        start = rf"\b{parent}\." if parent else r"\$\{\s*"
        if re.search(rf"{start}{re.escape(str(key))}\b", folders):
            return True
    edited = copy.deepcopy(composed)
    OmegaConf.set_readonly(edited, False)
    (edited[parent] if parent else edited)[key] = "<another value>"
    try:
        both: list[Any] = [OmegaConf.to_container(each, resolve=True) for each in (composed, edited)]
    except OmegaConfBaseException:
        return True
    for values in both:
        del (values[parent] if parent else values)[key]
    return bool(both[0] != both[1])


def unused_data_keys(composed: DictConfig) -> list[str]:
    """The keys under `data` that a run does not read and that no other setting refers to."""
    data: Any = OmegaConf.to_container(composed.data, resolve=True)

    def copied(key: str) -> bool:
        """A resolved file, or one with YAML anchors, has copies of a value where the references were."""
        forms = [{key: data[key]}, *([data[key]] if isinstance(data[key], dict) and data[key] else [])]
        return any(form.items() <= data[part].items() for form in forms for part in ("train", "val"))

    read = [*_DATA_PARTS, *(key for key in _OPTIONAL_DATA_PARTS if _has_target(data.get(key)))]
    return [key for key in data if key not in read and not copied(key) and not _is_referred_to(composed, key, "data")]


def warn_of_unused(keys: list[str]) -> None:
    """Warn of each key from `unused_data_keys`."""
    for key in keys:
        log.warning(
            "data.%s has no effect: a run reads only data.train, data.val, data.collate and, with a _target_, "
            "data.test and data.sampler, and no setting refers to it. Remove it, or give it to the datasets, as in "
            "+data.train.%s=...",
            *(key, key),
        )


def _own_keys(composed: DictConfig, values: Node) -> Node:
    """Take the user's own top-level keys out of `values`. One that nothing refers to is more likely a slip."""
    known = [each.name for each in fields(Config) if each.name != "own"]
    own = {key: values.pop(key) for key in list(values) if key not in known}
    # A run's stored settings are resolved, and no longer show their references.
    stored = values.get("resume") is not None or (
        HydraConfig.initialized() and not HydraConfig.get().runtime.choices.get("parallel")
    )
    if not stored and (key := next((key for key in own if not _is_referred_to(composed, key)), None)):
        nested = [f"{part}.{name}" for part in known if isinstance(values.get(part), dict) for name in values[part]]
        same = [name for name in nested if name.partition(".")[2] == key]
        hint = f"Did you mean {same[0]}?" if same else suggestion(str(key), known)
        raise SettingError(
            f"{key}={own[key]!r} is not a setting, and none refers to it. {hint} "
            f"A key of your own takes effect through an interpolation, as in 'optimizer.lr=${{{key}}}'."
        )
    return own


def parse(composed: DictConfig) -> Config:
    """Resolve every interpolation and check every value, once. Nothing downstream sees OmegaConf."""
    try:
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise SettingError(f"{error.full_key}: {str(error).splitlines()[0]}. Give it a value.") from None
    values["own"] = _own_keys(composed, values)
    values["parallel"] = _typed(ParallelConfig, values.get("parallel"), "parallel.")
    values["trainer"] = _typed(TrainerConfig, values.get("trainer"), "trainer.")
    values |= {key: {} for key in ("scheduler", "metrics", "callbacks", "logger", "debug") if values.get(key) is None}
    config = _typed(Config, values, "")
    if config.resume is None:  # stored settings may be resolved, and no longer show their references
        warn_of_unused(unused_data_keys(composed))
    return config
