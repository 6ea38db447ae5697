"""Which rows may be ranked by memory and speed: those that do the same work, or that spread their work alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from balanced.report.labels import assignments, label
from balanced.report.rows import BOOKKEEPING, Row

_DEVICES = "parallel.devices"


@dataclass(frozen=True)
class Group:
    """Rows that may be compared."""

    names: dict[Row, str]  # each row's label, without what `scope` says
    scope: str = ""  # what they share, and other rows do not
    varied: tuple[str, ...] = ()  # the settings outside `parallel` in which they differ


def _work(row: Row) -> dict[str, str]:
    return {key: v for key, v in row.settings.items() if not key.startswith("parallel.") and key not in BOOKKEEPING}


def _layout(row: Row) -> dict[str, str]:
    return {key: value for key, value in row.settings.items() if key.startswith("parallel.") and key != _DEVICES}


def _layouts(rows: Sequence[Row]) -> set[object]:
    return {(row.first.strategy_label, *_layout(row).items()) for row in rows}


def _varied(rows: Sequence[Row]) -> list[str]:
    keys = dict.fromkeys(key for row in rows for key in _work(row))
    return [key for key in keys if len({row.settings.get(key) for row in rows}) > 1]


def _counts(rows: Sequence[Row]) -> list[int]:
    return sorted({row.devices for row in rows if row.devices > 1})


def _group(rows: Sequence[Row], scope: dict[str, str]) -> Group:
    names = {}
    for row in rows:
        strategy = row.first.strategy_label
        facts = row.label.removeprefix(label(strategy, row.labelled))
        names[row] = label(strategy, {k: v for k, v in row.labelled.items() if k not in scope}) + facts
    return Group(names, " ".join(assignments(scope)))


def comparable(rows: Sequence[Row]) -> list[Group]:
    """The groups of two or more rows in which one thing varies: the strategy and its settings, or else the work."""
    rows = [row for row in rows if row.first.settings]
    varied, counts = _varied(rows), _counts(rows)
    if len(_layouts(rows)) == 1:
        return [Group({row: row.label for row in rows}, varied=(*varied, *[_DEVICES] * (len(counts) > 1)))]
    workloads: dict[object, list[Row]] = {}
    for row in rows:
        workloads.setdefault(tuple(_work(row).items()), []).append(row)
    groups = []
    for same in workloads.values():
        scope = {key: value for key, value in same[0].settings.items() if key in varied}
        for count in _counts(same) or [1]:  # one device is the baseline for any number of them
            members = [row for row in same if row.devices <= 1 or row.devices == count]
            groups.append(_group(members, scope | ({_DEVICES: str(count)} if len(counts) > 1 else {})))
    return [group for group in groups if len(group.names) > 1]


def confounders(rows: Sequence[Row]) -> list[str]:
    """The settings that vary along with the strategy, unless each strategy was run with each of their values."""
    rows = [row for row in rows if row.first.settings]
    several = [row for row in rows if row.devices > 1]

    def crossed(among: Sequence[Row], values: Sequence[object]) -> bool:
        pairs = {(value, *_layouts([row])) for row, value in zip(among, values, strict=True)}
        return len(pairs) == len(set(values)) * len(_layouts(among))

    keys = [key for key in _varied(rows) if not crossed(rows, [row.settings.get(key) for row in rows])]
    return keys + ["number of devices"] * (not crossed(several, [row.devices for row in several]))
