"""The comparison's table: its cells, which the page shares, and its form in the console."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from balanced.report.findings import VIRTUAL, difference, findings
from balanced.report.rows import Row, Statistic, metric_names
from balanced.report.terminal import format_table, printable
from balanced.utils.units import format_bytes

NOTHING = "-"
_LABEL_WIDTH = 52  # in the console


@dataclass(frozen=True)
class Column:
    """A column of the table, with a cell for each row."""

    title: str
    cells: list[str]
    numeric: bool = True


def _with_spread(figure: Statistic | None, form: str) -> str:
    if figure is None:
        return NOTHING
    return format(figure.mean, form) + ("" if figure.spread is None else f" ± {figure.spread:{form}}")


def memory_unit(rows: Sequence[Row]) -> tuple[str, int]:
    """The unit, and its bytes, in which all rows show their peaks."""
    unit = format_bytes(max((peak for row in rows for peak in row.peaks), default=0)).split()[1]
    return unit, 1024 ** ["B", "KiB", "MiB", "GiB"].index(unit)


def amount(value: float) -> str:
    """A number with at least three digits."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _split(row: Row) -> str:
    return ",".join(map(str, row.first.summary["split"] or [NOTHING])) + (" virtual" if row.virtual else "")


def _status(row: Row) -> str:
    steps = row.first.summary["steps"]
    return row.first.status + (f" at step {steps}" if steps and not row.finished else "")


def columns(rows: Sequence[Row]) -> list[Column]:
    """The table's columns, without those that would be empty."""
    found = []

    def add(title: str, cell: Callable[[Row], str], numeric: bool = True) -> None:
        cells = [cell(row) for row in rows]
        if set(cells) != {NOTHING}:
            found.append(Column(title, cells, numeric))

    def add_metric(name: str) -> None:
        add(name, lambda row: _with_spread(row.metric(name), ".2%" if name == "accuracy" else ".4f"))
        add("vs single", lambda row: difference(name, gap.mean) if (gap := row.from_single(name)) else NOTHING)

    unit, scale = memory_unit(rows)
    add("run", lambda row: row.label, numeric=False)
    if not all(row.finished for row in rows):
        add("status", _status, numeric=False)
    add("split", _split, numeric=False)
    if any(len(row.seeds) > 1 for row in rows):
        add("seeds", lambda row: str(len(row.seeds)) if row.finished and row.seeds else NOTHING)
    for name in metric_names(rows):
        add_metric(name)
    add("samples/s", lambda row: _with_spread(row.speed, ",.0f" if row.speed and row.speed.mean >= 10 else ".2f"))
    add("imbalance", lambda row: f"{value:.2f}" if (value := row.fullest.summary["imbalance"]) else NOTHING)
    add(f"peak {unit} per device", lambda row: " ".join(amount(p / scale) for p in row.peaks) or NOTHING, numeric=False)
    return found


def reason(problem: str) -> str:
    """A problem in one line: its first, or a traceback's last."""
    lines = problem.strip().splitlines() or [""]
    return lines[-1] if "Traceback (most recent call last)" in problem else lines[0]


def console_text(rows: Sequence[Row]) -> str:
    """The table and its notes. A long label goes on below its row, or it would push the figures off the screen."""
    wrapper = textwrap.TextWrapper(_LABEL_WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
    found = columns(rows)
    lines = [[column.title for column in found]]
    for label, *cells in zip(*(column.cells for column in found), strict=True):
        first, *more = wrapper.wrap(printable(label)) or [""]
        lines += [[first, *cells], *([line, *[""] * len(cells)] for line in more)]
    table = format_table(lines, right=[i for i, column in enumerate(found) if column.numeric], rule=True)
    notes = [f"{finding.title}: {finding.figure}, {finding.detail}." for finding in findings(rows)]
    notes += [VIRTUAL] * any(row.virtual for row in rows)
    notes += [
        f"{row.first.name} ({row.first.status}): {reason(row.first.problem)}" for row in rows if row.first.problem
    ]
    return "\n".join([table, "", *map(printable, notes)]).rstrip()
