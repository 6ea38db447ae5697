"""The verdicts of a comparison: which rows stand out among those that may be compared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from balanced.report.figures import MemoryUnit, difference, imbalance_text, metric_text, speed_text
from balanced.report.findings import mismatches, some
from balanced.report.rows import Row, Statistic, memory_unit, monitors
from balanced.report.runs import Monitor
from balanced.report.workloads import Group, comparable

_TIE = 0.01  # a few bytes or a timer's noise are no reason to choose
_ACCURACY = Monitor("accuracy", "max")
_SAME_WORK = ("optimizer.lr", "optimizer.weight_decay", "scheduler", "trainer.epochs", "trainer.max_steps")


@dataclass(frozen=True)
class Verdict:
    """A headline of the comparison, such as the lowest peak memory."""

    title: str
    figure: str
    detail: str
    tie: bool = False
    scope: str = ""  # the settings of the rows that it compares, where those are not all rows

    @property
    def qualifier(self) -> str:
        """What follows the title."""
        return f" for {self.scope}" * bool(self.scope) + " (tie)" * self.tie


def _level(values: Mapping[Row, float], best: float, text: Callable[[float], str], room: float = _TIE) -> list[Row]:
    """The rows that tie for `best`: those within `room` of it, and those that are written the same."""
    return [row for row, value in values.items() if abs(value - best) <= room * abs(best) or text(value) == text(best)]


def _names(best: Sequence[Row], values: Mapping[Row, float], names: Mapping[Row, str]) -> str:
    if len(best) == len(values) > 3:
        return f"all {len(best)} rows"
    return some([names[row] for row in best])


def _evenness(group: Group) -> Verdict | None:
    values = {row: value for row in group.names if (value := row.imbalance)}
    if not values or len(group.names) < 2:
        return None
    best = _level(values, low := min(values.values()), imbalance_text)
    detail = _names(best, values, group.names)
    if len({imbalance_text(values[row]) for row in best}) > 1:
        detail += f" within {_TIE:.0%}"
    if len(best) < len(values):
        worst = max(values, key=values.__getitem__)
        detail += f"; {group.names[worst]} has {imbalance_text(values[worst])}"
    elif len(values) == 1:
        detail += ", the only row on several devices"
    return Verdict("Most even memory", f"imbalance {imbalance_text(low)}", detail, len(best) > 1)


def _peak(group: Group, unit: MemoryUnit) -> Verdict | None:
    values = {row: max(row.peaks) for row in group.names if row.peaks}
    if len(values) < 2:
        return None
    best = _level(values, low := min(values.values()), lambda peak: unit.text(int(peak)))
    detail = _names(best, values, group.names)
    if others := [row for row in values if row not in best]:
        rivals = [row for row in others if len(row.peaks) > 1]  # beating one device says little
        worst = max(rivals or others, key=values.__getitem__)
        detail += f", {1 - low / values[worst]:.0%} below {group.names[worst]}"
    detail += " (virtual devices)" * any(row.virtual for row in best)
    return Verdict("Lowest peak memory", f"{unit.text(low)} {unit.name}", detail, len(best) > 1)


def _speed(group: Group) -> Verdict | None:
    values = {row: speed.mean for row in group.names if (speed := row.speed)}
    only_noise = bool(group.varied) and all(key.startswith(_SAME_WORK) for key in group.varied)
    if len(values) < 2 or only_noise or any(row.virtual for row in values):
        return None
    best = _level(values, top := max(values.values()), speed_text)
    return Verdict("Fastest", f"{speed_text(top)} samples/s", _names(best, values, group.names), len(best) > 1)


def _costs(rows: Sequence[Row], unit: MemoryUnit) -> list[Verdict]:
    """Memory and speed, for each group. Groups that agree, as those of two learning rates do, share a verdict."""
    groups = [(group, set(mismatches(list(group.names)))) for group in comparable(rows)]
    kinds: list[tuple[Callable[[Group], Verdict | None], str]] = [
        (_evenness, "memory source"),
        (lambda group: _peak(group, unit), "memory source"),
        (_speed, "hardware"),
    ]
    found = []
    for judge, obstacle in kinds:
        scopes: dict[Verdict, list[str]] = {}
        for group, mixed in groups:
            if not mixed & {"data", obstacle} and (verdict := judge(group)):
                scopes.setdefault(verdict, []).append(group.scope)
        found += [replace(verdict, scope=some(names)) for verdict, names in scopes.items()]
    return found


def _ranked(title: str, monitor: Monitor, scores: Mapping[Row, Statistic]) -> Verdict:
    values = {row: score.mean for row, score in scores.items()}
    top = (min if monitor.mode == "min" else max)(scores.values(), key=lambda score: score.mean)
    best = _level(values, top.mean, partial(metric_text, monitor.name), room=0)
    detail = _names(best, values, {row: row.label for row in best})
    widest = max(abs(value - top.mean) for value in values.values())
    if len(best) < len(values) and top.spread is not None and widest <= top.spread:
        detail += "; every row is within its spread over seeds"
    return Verdict(title, metric_text(monitor.name, top.mean), detail, len(best) > 1)


def _best_runs(rows: Sequence[Row]) -> list[Verdict]:
    """The best of the rows that monitor the same thing."""
    found, groups = [], monitors(rows)
    for monitor, same in groups.items():
        scores = {row: score for row in same if (score := row.score)}
        obstacles = {"data", "task"} if monitor.name == "loss" else {"data"}
        if len(scores) > 1 and not obstacles & mismatches(same).keys():
            verdict = _ranked(f"Best run by {monitor}", monitor, scores)
            if any(row.first.has_patience for row in scores):
                verdict = replace(verdict, detail=f"{verdict.detail}; with patience, a run's best evaluation counts")
            found.append(replace(verdict, scope="the runs that monitor it" * (len(groups) > 1)))
    return found


def _quality(rows: Sequence[Row]) -> list[Verdict]:
    """The best run, and the highest accuracy unless that says the same."""
    scores = {row: score for row in rows if (score := row.metric("accuracy"))}
    if not scores or len(rows) < 2 or "data" in mismatches(rows) or set(monitors(rows)) == {_ACCURACY}:
        return _best_runs(rows)
    accuracy = _ranked("Highest accuracy", _ACCURACY, scores)
    return [*_best_runs(rows), accuracy] if any(row.first.summary["monitor"] for row in rows) else [accuracy]


def _furthest(rows: Sequence[Row], metric: str) -> list[Verdict]:
    """A row that diverged counts here, if its `single` did not."""
    paired = [row for row in rows if row.single and not row.single.diverged]
    if not (gaps := {row: gap.mean for row in paired if (gap := row.from_single(metric))}):
        return []
    row = max(gaps, key=lambda row: abs(gaps[row]))
    best = _level(gaps, gaps[row], lambda gap: difference(metric, gap), room=0)
    detail = some([each.label for each in best]) if gaps[row] else "no row differs"
    if gaps[row] and row.single and (own := row.single.metric(metric)) and own.spread is not None:
        detail += f", {'within' if abs(gaps[row]) <= own.spread else 'beyond'} single's spread over seeds"
    tie = len(best) > 1 and bool(gaps[row])
    return [Verdict(f"Furthest from single in {metric}", difference(metric, gaps[row]), detail, tie)]


def verdicts(rows: Sequence[Row]) -> list[Verdict]:
    """The headlines, with memory first where strategies are compared. Nothing is ranked that is not comparable."""
    sound = [row for row in rows if row.sound]
    names = [*(monitor.name for monitor in monitors(sound) if monitor.name != "loss"), "accuracy", "loss"]
    furthest = next(filter(None, (_furthest(rows, name) for name in names)), [])
    costs, quality = _costs(sound, memory_unit(rows)), _quality(sound)
    asks_for_the_best = len({row.first.strategy for row in rows}) == 1 and any(r.first.summary["monitor"] for r in rows)
    return (quality + costs if asks_for_the_best else costs + quality) + furthest
