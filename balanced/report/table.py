"""The comparison's table: its cells, which the page shares, and its form in the console."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from balanced.report.figures import difference, imbalance_text, metric_text, speed_text
from balanced.report.findings import VIRTUAL, omitted_defaults
from balanced.report.rows import Row, Statistic, memory_unit, metric_names, monitors
from balanced.report.runs import reason
from balanced.report.terminal import format_table, printable
from balanced.report.verdicts import verdicts

NOTHING = "-"
_LABEL_WIDTH = 52  # in the console


@dataclass(frozen=True)
class Column:
    """A column of the table, with a cell for each row."""

    title: str
    cells: list[str]
    numeric: bool = True


def _with_spread(figure: Statistic | None, text: Callable[[float], str]) -> str:
    if figure is None:
        return NOTHING
    return text(figure.mean) + ("" if figure.spread is None else f" ± {text(figure.spread)}")


def _metric(name: str, figure: Statistic | None) -> str:
    return _with_spread(figure, partial(metric_text, name, like=figure.mean)) if figure else NOTHING


def _speed(row: Row) -> str:
    return _with_spread(speed, partial(speed_text, like=speed.mean)) if (speed := row.speed) else NOTHING


def _split(row: Row) -> str:
    return ",".join(map(str, row.first.summary["split"] or [NOTHING])) + (" virtual" if row.virtual else "")


def _status(row: Row) -> str:
    steps = row.first.summary["steps"]
    return row.outcome + (f" at step {steps}" if steps and not row.finished else "")


def columns(rows: Sequence[Row]) -> list[Column]:
    """The table's columns, without those that would be empty."""
    found = []

    def add(title: str, cell: Callable[[Row], str], numeric: bool = True) -> None:
        cells = [cell(row) for row in rows]
        if set(cells) != {NOTHING}:
            found.append(Column(title, cells, numeric))

    def add_metric(name: str) -> None:
        add(name, lambda row: _metric(name, row.metric(name)))
        add("vs single", lambda row: difference(name, gap.mean) if (gap := row.from_single(name)) else NOTHING)

    def add_best(name: str, among: Sequence[Row]) -> None:
        add(f"best {name}", lambda row: _metric(name, row.score if row in among else None))
        add("at step", lambda row: _with_spread(row.best_step if row in among else None, "{:.0f}".format))

    unit = memory_unit(rows)
    add("run", lambda row: row.label, numeric=False)
    if not all(row.sound for row in rows):
        add("status", _status, numeric=False)
    add("split", _split, numeric=False)
    if any(len(row.seeds) > 1 for row in rows):
        add("seeds", lambda row: str(len(row.seeds)) if row.finished and row.seeds else NOTHING)
    for name in metric_names(rows):
        add_metric(name)
    for monitor, same in monitors([row for row in rows if row.first.has_patience]).items():
        add_best(monitor.name, same)
    add("samples/s", _speed)
    add("imbalance", lambda row: imbalance_text(row.imbalance) if row.imbalance else NOTHING)
    add(f"peak {unit.name} per device", lambda row: " ".join(map(unit.text, row.peaks)) or NOTHING, numeric=False)
    return found


def problems(rows: Sequence[Row]) -> dict[Row, str]:
    """What went wrong, for each row that diverged or did not finish."""
    return {row: problem for row in rows if (problem := row.first.problem or row.first.divergence)}


def console_text(rows: Sequence[Row]) -> str:
    """The table and its notes. A long label goes on below its row, or it would push the figures off the screen."""
    wrapper = textwrap.TextWrapper(_LABEL_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    found = columns(rows)
    lines = [[column.title for column in found]]
    for label, *cells in zip(*(column.cells for column in found), strict=True):
        first, *more = wrapper.wrap(printable(label)) or [""]
        lines += [[first, *cells], *([line, *[""] * len(cells)] for line in more)]
    table = format_table(lines, right=[i for i, column in enumerate(found) if column.numeric], rule=True)
    notes = [f"{each.title}{each.qualifier}: {each.figure}, {each.detail}." for each in verdicts(rows)]
    notes += filter(None, [omitted_defaults(rows), VIRTUAL * any(row.virtual for row in rows)])
    for row, problem in problems(rows).items():
        folder = f" [{row.first.name}]" * (row.first.name not in row.label)
        notes.append(f"{row.label} ({row.outcome}): {reason(problem)}{folder}")
    return "\n".join([table, "", *map(printable, notes)]).rstrip()
