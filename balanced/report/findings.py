"""What a comparison says in words, beside its verdicts: what must not be compared, and what its labels omit."""

from collections.abc import Callable, Sequence

from balanced.report.labels import assignments
from balanced.report.rows import Row
from balanced.report.workloads import confounders
from balanced.utils.run_folder import SOURCES

VIRTUAL = "Virtual devices share hardware: results and memory are as on separate devices, but speed is not."
_SAME_DATA = "data.sampler.", "data.test."  # neither changes the samples that a run trains or validates on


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
    settings = {key: value for key, value in row.settings.items() if not f"{key}.".startswith(_SAME_DATA)}
    own = [f"{key}={value}" for key, value in settings.items() if key.startswith(f"{part}.")]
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


def mismatches(rows: Sequence[Row]) -> dict[str, str]:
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
        "trainer.monitor": ("scores", _mixed(rows, lambda row: str(row.first.monitor))),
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
    mixed, finished = mismatches(rows), [row for row in rows if row.finished]
    found = list(mixed.values())
    if keys := [key for key in confounders(finished) if not {key, key.partition(".")[0]} & mixed.keys()]:
        found.append(
            f"The runs differ in their {some(keys)} as well as in their strategy or its settings, so a gap in memory "
            "or speed may come from either. Those verdicts compare only runs that are otherwise alike."
        )
    alone = [row.label for row in finished if not row.first.is_single and row.single is None]
    if alone and any(row.first.is_single for row in finished):
        found.append(f"No finished run of single has the same training settings and seed as: {some(alone)}.")
    return found + [f"{run.name}: {flaw}." for row in rows for run in row.runs for flaw in run.flaws]


def omitted_defaults(rows: Sequence[Row]) -> str:
    """A sentence with the defaults that some labels leave out while others name another value, if there are any."""
    left_out = [{key: value for key, value in row.settings.items() if key not in row.labelled} for row in rows]
    pairs = dict.fromkeys(pair for settings in left_out for pair in assignments(settings))
    return f"Labels leave out these defaults: {', '.join(pairs)}." if pairs else ""
