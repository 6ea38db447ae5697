"""Finding runs' folders and reading them, whatever state they are in."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from balanced.report.events import Curve, read_curves
from balanced.utils.capabilities import STRATEGIES
from balanced.utils.run_folder import CHECKPOINTS, CONFIG, HYDRA, SUMMARY, read_summary

CURVES = ("train/loss", "val/loss", "train/accuracy", "val/accuracy")
PARTS = ("model", "data", "task", "optimizer", "scheduler")
_STEP = re.compile(r"\b(?:at|in|of|after) step (\d{1,18})\b")
_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # the C one is ten times as fast


class Monitor(NamedTuple):
    """The validation metric by which a run is judged, and whether it is best at its `min` or its `max`."""

    name: str = "loss"
    mode: str = "min"

    def __str__(self) -> str:
        return f"{'lowest' if self.mode == 'min' else 'highest'} {self.name}"


@dataclass
class RunRecord:
    """What a run's folder says. `summary` has every key of `_KINDS`, null where it is not known."""

    name: str
    folder: Path
    status: str  # the summary's, or "damaged"
    summary: dict[str, Any]
    settings: dict[str, str] = field(default_factory=dict)  # by dotted key; a part's own key holds its name
    curves: dict[str, Curve] = field(default_factory=dict)
    problem: str | None = None  # why it is not finished
    flaws: list[str] = field(default_factory=list)  # in files that the results do not depend on
    overridden: set[str] = field(default_factory=set)  # the keys on its command line
    divergence: str | None = None  # how it diverged, if it did
    ceiling: float = math.inf  # a training loss above this has blown up

    @property
    def strategy(self) -> str | None:
        """Its strategy's name, if that is known."""
        return self.summary["strategy"] or self.settings.get("parallel.strategy")

    @property
    def strategy_label(self) -> str | None:
        """Its strategy as a label names it, which says if `parallel=auto` picked it."""
        picked = self.settings.get("parallel.strategy") == "auto" and self.strategy != "auto"
        return f"{self.strategy} (auto)" if picked else self.strategy

    @property
    def is_single(self) -> bool:
        """Whether it is a one-device baseline."""
        return self.strategy in STRATEGIES and STRATEGIES[self.strategy].one_device

    @property
    def seed(self) -> int | None:
        """Its seed, if that is known."""
        seed = self.settings.get("seed", "")
        return int(seed) if seed.isdecimal() else None

    @property
    def metrics(self) -> dict[str, float]:
        """Its last validation metrics, by name."""
        known = {"loss": self.summary["val_loss"], "accuracy": self.summary["val_accuracy"]}
        return {name: v for name, v in ((self.summary["val_metrics"] or {}) | known).items() if v is not None}

    @property
    def monitor(self) -> Monitor:
        """What it monitored. Before summaries said so, that was always the loss."""
        name, mode = self.summary["monitor"], self.summary["monitor_mode"]
        return Monitor(name, mode) if name and mode else Monitor()

    @property
    def has_patience(self) -> bool:
        """Whether it was to stop once it no longer gained, which is some evaluations after its best."""
        return self.settings.get("trainer.patience", "null") != "null"

    @property
    def score(self) -> float | None:
        """The figure by which it is ranked."""
        return score(self.summary, self.has_patience)


def score(summary: Mapping[str, Any], has_patience: bool) -> float | None:
    """A run's monitored metric, for the report and for sweepers: the last value, or with patience the best."""
    name = summary.get("monitor") or "loss"
    last = (summary.get("val_metrics") or {}).get(name, summary.get("val_loss") if name == "loss" else None)
    value: float | None = summary.get("monitor_best") if has_patience else last
    return value


def flattened(node: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in node.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def shown(value: Any) -> str:
    """A value as one would write it in an override."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(shown, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{shown(item)}" for key, item in value.items()) + "}"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def reason(problem: str) -> str:
    """A problem in one line: its first, or a traceback's last. Long lists of samples are cut short."""
    lines = problem.strip().splitlines() or [""]
    line = lines[-1] if "Traceback (most recent call last)" in problem else lines[0]
    return re.sub(r"(samples \d+, \d+, \d+)(, \d+){3,}", r"\1 and others", line)


@cache
def defaults(part: str = "", choice: str = "config") -> dict[str, str]:
    """The shipped settings of a part such as `model=cnn`, or `init_from` and those under `parallel` and `trainer`."""
    folder = resources.files("balanced.conf")
    for file in (folder / part if part else folder).iterdir():
        if file.name == f"{choice}.yaml":
            config = yaml.load(file.read_bytes(), _LOADER)
            nodes = {part: config} if part else {key: config[key] for key in ("init_from", "parallel", "trainer")}
            return {key: shown(value) for key, value in flattened(nodes).items()}
    return {}


def _number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf


def _count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _list_of(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(fits, value))


_KINDS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("strategy", "memory_source", "error", "monitor", "stopped_by"), _text),
    **dict.fromkeys(("devices", "hardware"), _list_of(_text)),
    **dict.fromkeys(("split", "peak_bytes"), _list_of(_count)),
    **dict.fromkeys(("accumulate", "steps", "train_samples", "val_samples", "monitor_best_step"), _count),
    **dict.fromkeys(("train_loss", "val_loss", "val_accuracy", "samples_per_s", "imbalance", "monitor_best"), _number),
    "monitor_mode": lambda value: value in ("min", "max"),
    "virtual": lambda value: isinstance(value, bool),
    "val_metrics": lambda value: isinstance(value, dict) and all(v is None or _number(v) for v in value.values()),
}


def _outcome(folder: Path) -> tuple[str, dict[str, Any], str | None]:
    try:
        summary = read_summary(folder)
        if not summary:
            return "interrupted", {}, f"It has no {SUMMARY}: it is starting, or was killed as it started."
        status = summary.get("status")
        if status not in ("finished", "failed", "interrupted"):
            raise ValueError(f"its status is {status!r}")
        needs_loss = status == "finished" and "monitor" not in summary
        for key, fits in _KINDS.items():
            value = summary.get(key)
            if not (fits(value) if value is not None else not (needs_loss and key == "val_loss")):
                raise ValueError(f"its {key} is {shown(value)}")
    except (OSError, ValueError) as error:
        return "damaged", {}, f"{SUMMARY} cannot be read: {error}."
    # Losses are read some steps late, and a killed run's summary is old: the error knows the step better.
    if status == "failed" and (named := _STEP.search(reason(summary.get("error") or ""))):
        summary["steps"] = int(named[1])
    reasons = {"failed": "See its train.log.", "interrupted": "It was stopped or killed, or is still going."}
    return status, summary, None if status == "finished" else summary.get("error") or reasons[status]


def _choices(folder: Path) -> dict[str, Any]:
    """Such as `model: cnn`. The rest of Hydra's file is long, so it is left unparsed."""
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        if block := re.search(rb"\n( +)choices:\s*?\n((?:\1 .*\n)+)", (folder / HYDRA / "hydra.yaml").read_bytes()):
            return dict(yaml.load(block[2], _LOADER))
    return {}


def _overridden(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        overrides = yaml.load((folder / HYDRA / "overrides.yaml").read_bytes(), _LOADER)
        return {str(override).partition("=")[0].lstrip("+") for override in overrides}
    return set()


def _settings(folder: Path) -> dict[str, str]:
    config = yaml.load((folder / CONFIG).read_bytes(), _LOADER)
    if not isinstance(config, dict):
        raise yaml.YAMLError
    training = {key: node for key, node in config.items() if key not in ("resume", "logger")}
    settings = {key: shown(value) for key, value in flattened(training).items()}
    settings |= {key: value for key, value in defaults().items() if key not in settings}  # added since it ran
    choices = _choices(folder)
    for part in PARTS:
        target = settings.get(f"{part}._target_") or settings.get(f"{part}.train._target_", "none")
        settings[part] = str(choices.get(part) or target.rpartition(".")[2])
    return settings


def _read(folder: Path, name: str) -> RunRecord:
    status, summary, problem = _outcome(folder)
    record = RunRecord(name, folder, status, {key: summary.get(key) for key in _KINDS}, problem=problem)
    try:
        record.settings, record.overridden = _settings(folder), _overridden(folder)
    except (OSError, ValueError, yaml.YAMLError):
        record.flaws.append(f"{CONFIG} is missing or damaged, so its settings are unknown")
    record.curves, damaged = read_curves(folder, {*CURVES, f"val/{record.monitor.name}"})
    record.flaws += [f"{file} is damaged, so its curves may stop short" for file in damaged]
    return record


def _natural(path: Path) -> list[int | str]:
    """Job 10 comes after job 9."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", str(path)))]


def find_runs(root: Path) -> list[Path]:
    """The runs' folders at and below `root`."""
    found, seen = [], set()
    for folder, subfolders, files in os.walk(root.resolve(), followlinks=True):
        real = Path(folder).resolve()
        skipped = real in seen  # a link may lead in a circle
        subfolders[:] = [name for name in subfolders if not (skipped or name == CHECKPOINTS or name.startswith("."))]
        if not skipped and (SUMMARY in files or {CONFIG, "train.log"} <= set(files)):
            found.append(real)
        seen.add(real)
    return sorted(found, key=_natural)


def read_runs(folders: Iterable[Path]) -> list[RunRecord]:
    """Each run once, named by its path from the folder that holds them all."""
    unique = list(dict.fromkeys(folders))
    try:
        base = Path(os.path.commonpath([folder.parent for folder in unique]))
    except ValueError:  # they are on different drives
        return [_read(folder, folder.as_posix()) for folder in unique]
    return [_read(folder, folder.relative_to(base).as_posix()) for folder in unique]
