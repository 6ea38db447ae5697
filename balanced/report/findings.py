"""What a comparison says in words: which rows stand out, and what must not be compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from balanced.report.rows import Row, Statistic
from balanced.utils.run_folder import SOURCES
from balanced.utils.units import format_bytes

_TIE = 0.99  # peaks this close are named together: a few bytes are no reason to choose
VIRTUAL = "Virtual devices share hardware: results and memory are as on separate devices, but speed is not."


@dataclass(frozen=True)
class Finding:
    """A headline of the comparison, such as the lowest peak memory."""

    title: str
    figure: str
    detail: str


def some(names: Sequence[str], most: int = 3) -> str:
    """The first `most` of `names`, for a message."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def hardware(row: Row) -> str:
    """The kinds of device that a row ran on."""
    return " + ".join(sorted(set(row.first.summary["hardware"] or ["unknown hardware"])))


def memory_source(row: Row) -> str:
    """What measured a row's peaks, in words."""
    source = row.first.summary["memory_source"]
    return str(SOURCES.get(source, source))


def _part(row: Row, part: str) -> str:
    own = [f"{key}={value}" for key, value in row.settings.items() if key.startswith(f"{part}.")]
    return " ".join([row.first.settings.get(part, "unknown"), *own])


def _data(row: Row) -> str:
    summary = row.first.summary
    return f"{_part(row, 'data')} with {summary['train_samples']} + {summary['val_samples']} samples"


def _mixed(rows: Sequence[Row], describe: Callable[[Row], str]) -> str | None:
    kinds: dict[str, list[str]] = {}
    for row in rows:
        kinds.setdefault(describe(row), []).extend(run.name for run in row.runs)
    told = [f"{kind} ({some(names, 2)})" for kind, names in kinds.items()]
    return some(told, 4) if len(told) > 1 else None


def _mismatches(rows: Sequence[Row]) -> dict[str, str]:
    """A warning for each respect in which the finished rows cannot be compared."""
    rows = [row for row in rows if row.finished]
    known = [row for row in rows if row.first.settings]
    several = [row for row in rows if len(row.first.summary["devices"] or []) > 1]
    # One device of an unequal pair is not other hardware.
    cards = {name for row in several for name in row.first.summary["hardware"] or []}
    apart = [row for row in rows if row in several or not cards.issuperset(row.first.summary["hardware"] or [""])]
    checks = {
        "data": ("results, memory and speed", _mixed(known, _data)),
        "task": ("losses", _mixed(known, lambda row: _part(row, "task"))),
        "hardware": ("speeds", _mixed(apart, hardware)),
        "kind of device": ("speeds", _mixed(several, lambda row: "virtual" if row.virtual else "separate")),
        "memory source": ("peaks", _mixed(rows, memory_source)),
    }
    return {
        what: f"The runs differ in their {what}, so their {figures} are not comparable: {kinds}."
        for what, (figures, kinds) in checks.items()
        if kinds
    }


def warnings(rows: Sequence[Row]) -> list[str]:
    """Why some rows cannot be compared, and which files are damaged."""
    found = list(_mismatches(rows).values())
    finished = [row for row in rows if row.finished]
    alone = [row.label for row in finished if not row.first.is_single and row.single is None]
    if alone and any(row.first.is_single for row in finished):
        found.append(f"No finished run of single has the same training settings and seed as: {some(alone)}.")
    return found + [f"{run.name}: {flaw}." for row in rows for run in row.runs for flaw in run.flaws]


def difference(metric: str, value: float) -> str:
    """A signed difference: of accuracy in percentage points, and of a loss with enough digits to show rounding."""
    if metric == "accuracy":
        return f"{100 * value:+.2f} pt" if abs(value) >= 5e-5 else "0.00 pt"
    return "0" if value == 0 else f"{value:+.4f}" if abs(value) >= 1e-4 else f"{value:+.0e}"


def _memory(rows: Sequence[Row]) -> Finding:
    low = min(max(row.peaks) for row in rows)
    best = [row for row in rows if _TIE * max(row.peaks) <= low]
    others = [row for row in rows if row not in best]
    detail = some([row.label for row in best], 2) if others else "about the same in every finished row"
    if others:
        rivals = [row for row in others if len(row.peaks) > 1]  # beating one device says little
        worst = max(rivals or others, key=lambda row: max(row.peaks))
        detail += f", {1 - low / max(worst.peaks):.0%} below {worst.label}"
    virtual = " (virtual devices)" if any(row.virtual for row in best) else ""
    return Finding("Lowest peak memory", format_bytes(low), detail + virtual)


def _accuracy(scores: Sequence[tuple[Statistic, str]]) -> Finding:
    best = max((score for score, _ in scores), key=lambda score: score.mean)
    top = f"{best.mean:.2%}"
    names = [name for score, name in scores if f"{score.mean:.2%}" == top]
    detail = some(names)
    if len(names) == len(scores):
        detail = "the same in every finished row"
    elif best.spread is not None and all(best.mean - score.mean <= best.spread for score, _ in scores):
        detail += "; every row is within its spread over seeds"
    return Finding("Highest accuracy", top, detail)


def _furthest(rows: Sequence[Row]) -> list[Finding]:
    for metric in "accuracy", "loss":
        if gaps := [(gap.mean, row) for row in rows if (gap := row.from_single(metric))]:
            mean, row = max(gaps, key=lambda pair: abs(pair[0]))
            detail = row.label if mean else "no row differs"
            if mean and row.single and (own := row.single.metric(metric)) and own.spread is not None:
                detail += f", {'within' if abs(mean) <= own.spread else 'beyond'} single's spread over seeds"
            return [Finding(f"Furthest from single in {metric}", difference(metric, mean), detail)]
    return []


def findings(rows: Sequence[Row]) -> list[Finding]:
    """The headlines. Nothing is ranked by a figure that is not comparable."""
    mixed, rows = set(_mismatches(rows)), [row for row in rows if row.finished]
    if len(rows) < 2 or "data" in mixed:
        return _furthest(rows)
    found = []
    if "memory source" not in mixed and (measured := [row for row in rows if row.peaks]):
        found.append(_memory(measured))
    speeds = [(speed.mean, row.label) for row in rows if (speed := row.speed)]
    if speeds and "hardware" not in mixed and not any(row.virtual for row in rows):
        found.append(Finding("Fastest", f"{max(speeds)[0]:,.0f} samples/s", max(speeds)[1]))
    if scores := [(score, row.label) for row in rows if (score := row.metric("accuracy"))]:
        found.append(_accuracy(scores))
    return found + _furthest(rows)
