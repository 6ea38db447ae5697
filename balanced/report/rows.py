"""The rows of a comparison: runs that differ only in their seed, and how far they are from `single`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from balanced.report.divergence import mark_diverged
from balanced.report.figures import MemoryUnit
from balanced.report.labels import differences, label, without_defaults
from balanced.report.runs import Monitor, RunRecord, shown

# Equal settings can still give these other values: `parallel.devices=auto` on two machines, a file that has grown.
_FACTS = ("hardware", "devices", "split", "virtual", "memory_source", "train_samples", "val_samples", "steps")
BOOKKEEPING = {f"trainer.{key}" for key in ("log_every", "checkpoint_every", "keep_checkpoints", "check")}
# With `parallel.*`, the settings in which a run may differ from the `single` that it is held against.
_SAME_TRAINING = BOOKKEEPING | {"trainer.accumulate", "trainer.workers"}


@dataclass(frozen=True)
class Statistic:
    """A figure's mean and spread over seeds."""

    mean: float
    spread: float | None  # the sample standard deviation over seeds; None for one seed


def _statistic(values: Sequence[float]) -> Statistic | None:
    return Statistic(fmean(values), stdev(values) if len(values) > 1 else None) if values else None


@dataclass(eq=False)
class Row:
    """Sound runs of one setup. One that diverged or did not finish has a row to itself, so that it is in no mean."""

    label: str
    settings: dict[str, str]  # those in which it differs from some other row
    labelled: dict[str, str]  # those of them that its label shows
    runs: list[RunRecord] = field(default_factory=list)
    single: "Row | None" = None

    @property
    def first(self) -> RunRecord:
        """The run that stands for all in their status and settings."""
        return self.runs[0]

    @property
    def finished(self) -> bool:
        """Whether its runs finished."""
        return self.first.status == "finished"

    @property
    def diverged(self) -> bool:
        """Whether its loss blew up, whether or not that ended the run."""
        return self.first.divergence is not None

    @property
    def sound(self) -> bool:
        """Whether its runs finished without diverging."""
        return self.finished and not self.diverged

    @property
    def outcome(self) -> str:
        """Its status, for people."""
        if not self.diverged:
            return self.first.status
        return "diverged" if self.finished else f"diverged, {self.first.status}"

    @property
    def devices(self) -> int:
        """How many devices it used."""
        return len(self.first.summary["devices"] or self.peaks)

    @property
    def virtual(self) -> bool:
        """Whether its devices shared hardware."""
        return bool(self.first.summary["virtual"])

    @property
    def seeds(self) -> list[int]:
        """Its runs' distinct seeds."""
        return sorted({run.seed for run in self.runs if run.seed is not None})

    @property
    def fullest(self) -> RunRecord:
        """The run with the highest peak: memory has to fit in every run."""
        return max(self.runs, key=lambda run: max(run.summary["peak_bytes"] or [0]))

    @property
    def peaks(self) -> list[int]:
        """Each device's peak bytes in `fullest`."""
        return self.fullest.summary["peak_bytes"] or []

    @property
    def imbalance(self) -> float | None:
        """That of `fullest`. One device has none."""
        return self.fullest.summary["imbalance"] if self.devices > 1 else None

    def _by_seed(self, read: Callable[[RunRecord], float | None]) -> dict[int | None, float]:
        """A seed that was run twice counts once, or it would shrink the spread."""
        values: dict[int | None, list[float]] = {}
        for run in self.runs:
            if (value := read(run)) is not None:
                values.setdefault(run.seed, []).append(value)
        return {seed: fmean(repeats) for seed, repeats in values.items()}

    def values(self, metric: str) -> dict[int | None, float]:
        """A validation metric, by seed."""
        return self._by_seed(lambda run: run.metrics.get(metric))

    def metric(self, metric: str) -> Statistic | None:
        """A validation metric over all seeds."""
        return _statistic(list(self.values(metric).values()))

    @property
    def scores(self) -> dict[int | None, float]:
        """The monitored metric, by seed."""
        return self._by_seed(lambda run: run.score)

    @property
    def score(self) -> Statistic | None:
        """The monitored metric over all seeds."""
        return _statistic(list(self.scores.values()))

    @property
    def best_step(self) -> Statistic | None:
        """The step at which the monitored metric was best."""
        return _statistic(list(self._by_seed(lambda run: run.summary["monitor_best_step"]).values()))

    @property
    def speed(self) -> Statistic | None:
        """Samples per second."""
        return _statistic(list(self._by_seed(lambda run: run.summary["samples_per_s"]).values()))

    def from_single(self, metric: str) -> Statistic | None:
        """A metric's difference from `single`, paired by seed so that a missing seed adds no noise."""
        theirs = self.single.values(metric) if self.single else {}
        return _statistic([value - theirs[seed] for seed, value in self.values(metric).items() if seed in theirs])


def metric_names(rows: Sequence[Row]) -> list[str]:
    """The validation metrics that any run has, accuracy and loss first."""
    names = dict.fromkeys(name for row in rows for run in row.runs for name in run.metrics)
    return sorted(names, key=lambda name: (name != "accuracy", name != "loss"))


def monitors(rows: Sequence[Row]) -> dict[Monitor, list[Row]]:
    """The rows, by what they monitored."""
    found: dict[Monitor, list[Row]] = {}
    for row in rows:
        found.setdefault(row.first.monitor, []).append(row)
    return found


def memory_unit(rows: Sequence[Row]) -> MemoryUnit:
    """The unit in which all these rows show their peaks."""
    return MemoryUnit.of(peak for row in rows for peak in row.peaks)


def _facts(run: RunRecord) -> dict[str, str]:
    facts = {key: run.summary[key] for key in _FACTS} | {"hardware": sorted(set(run.summary["hardware"] or []))}
    if run.has_patience or run.summary["stopped_by"]:  # each seed stops at a step of its own
        facts["steps"] = "until stopped"
    return {key: shown(value) for key, value in facts.items()}


def _tell_apart(rows: Sequence[Row]) -> None:
    """Where finished rows have the same label, add the facts that differ until they do not."""
    for key in _FACTS:
        alike: dict[str, list[Row]] = {}
        for row in rows:
            alike.setdefault(row.label, []).append(row)
        for same in (same for same in alike.values() if len(same) > 1):
            values = [_facts(row.first)[key] for row in same]
            if len(set(values)) > 1:
                for row, value in zip(same, values, strict=True):
                    row.label += f" {key}={value}"


def _training(row: Row) -> tuple[object, ...]:
    settings = [(k, v) for k, v in row.settings.items() if not k.startswith("parallel.") and k not in _SAME_TRAINING]
    return *settings, *(_facts(row.first)[key] for key in ("train_samples", "val_samples", "steps"))


def _pair_with_single(rows: Sequence[Row]) -> None:
    singles = [row for row in rows if row.first.is_single]
    for row in rows:
        if not row.first.is_single:
            ours, training = (row.settings | _facts(row.first)).items(), _training(row)
            candidates = [s for s in singles if _training(s) == training and set(s.seeds) & set(row.seeds)]
            row.single = max(candidates, key=lambda s: len(ours & (s.settings | _facts(s.first)).items()), default=None)


def make_rows(runs: Sequence[RunRecord]) -> list[Row]:
    """Group and label runs, and pair each row with its `single` baseline."""
    rows: dict[object, Row] = {}
    several_seeds = len({run.seed for run in runs} - {None}) > 1
    mark_diverged(runs)
    for run, settings in zip(runs, differences(runs), strict=True):
        key: object = run.folder
        strategy, labelled = run.strategy_label, without_defaults(run, settings)
        if not run.settings:
            text = f"{run.strategy} ({run.name})" if run.strategy else run.name
        elif run.status == "finished" and not run.divergence:
            text, key = label(strategy, labelled), (strategy, *settings.items(), *_facts(run).values())
        else:
            text = label(strategy, labelled | ({"seed": shown(run.seed)} if several_seeds else {}))
        rows.setdefault(key, Row(text, settings, labelled)).runs.append(run)
    known = [row for row in rows.values() if row.finished and row.first.settings]
    _tell_apart(known)
    _pair_with_single(known)
    return list(rows.values())
