"""The comparison for other programs: CSV and JSON."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from balanced.report.findings import warnings
from balanced.report.rows import Row, Statistic, metric_names
from balanced.report.runs import RunRecord, shown
from balanced.report.verdicts import verdicts

FORMAT = 1
# How the two files begin, by which an earlier report is told from a file of the user's.
CSV_START, JSON_START = "run,label,status,", '{\n  "kind": "balanced compare"'
_FROM_SUMMARY = (
    *("devices", "hardware", "virtual", "split", "accumulate", "steps", "train_samples", "val_samples"),
    *("train_loss", "val_loss", "val_accuracy", "samples_per_s", "memory_source", "imbalance"),
)
_MONITORING = "monitor", "monitor_mode", "monitor_best", "monitor_best_step", "stopped_by"


def _run(run: RunRecord, row: Row) -> dict[str, Any]:
    head = {"run": run.name, "label": row.label, "status": run.status, "strategy": run.strategy, "seed": run.seed}
    return head | {key: run.summary[key] for key in _FROM_SUMMARY}


def _monitoring(run: RunRecord) -> dict[str, Any]:
    return {key: run.summary[key] for key in _MONITORING} | {"score": run.score}


def _plain(figure: Statistic | None) -> dict[str, Any] | None:
    return None if figure is None else asdict(figure)


def _row(row: Row) -> dict[str, Any]:
    names = metric_names([row])
    return {
        "label": row.label,
        "status": row.first.status,
        "diverged": row.diverged,
        "strategy": row.first.strategy,
        "settings": row.settings,
        "seeds": row.seeds,
        "virtual": row.first.summary["virtual"],
        "val_metrics": {name: _plain(row.metric(name)) for name in names},
        "score": _plain(row.score),
        "single": row.single.label if row.single else None,
        "from_single": {name: _plain(row.from_single(name)) for name in names if row.single},
        "samples_per_s": _plain(row.speed),
        "peak_bytes": row.peaks or None,
        "imbalance": row.imbalance,
        "runs": [
            _run(run, row)
            | {"peak_bytes": run.summary["peak_bytes"], "val_metrics": run.metrics}
            | {"folder": str(run.folder), "error": run.problem, "divergence": run.divergence}
            | _monitoring(run)
            for run in row.runs
        ],
    }


def json_text(rows: Sequence[Row]) -> str:
    """The comparison as JSON, with each row's runs inside it."""
    whole = {"kind": "balanced compare", "format": FORMAT, "warnings": warnings(rows), "rows": list(map(_row, rows))}
    return json.dumps(whole | {"verdicts": list(map(asdict, verdicts(rows)))}, indent=2) + "\n"


def _cell(value: Any) -> Any:
    if isinstance(value, bool | list):
        return shown(value)
    # A spreadsheet would take it for a formula. Numbers are left alone, the negative ones too.
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def csv_text(rows: Sequence[Row]) -> str:
    """The comparison as CSV, with a line for each run."""
    names, lines = metric_names(rows), []
    keys = dict.fromkeys(key for row in rows for key in row.settings)
    devices = max(len(run.summary["peak_bytes"] or []) for row in rows for run in row.runs)
    for row in rows:
        theirs = {name: row.single.values(name) if row.single else {} for name in names}
        for run in row.runs:
            line, peaks, ours = _run(run, row), dict(enumerate(run.summary["peak_bytes"] or [])), run.metrics
            line |= {f"peak_bytes_device{i}": peaks.get(i) for i in range(devices)}
            for name in names:
                paired = name in ours and run.seed in theirs[name]
                line.setdefault(f"val_{name}", ours.get(name))
                line[f"val_{name}_from_single"] = ours[name] - theirs[name][run.seed] if paired else None
            line |= {key: row.settings.get(key) for key in keys if key not in line}
            lines.append(line | {"error": run.problem, "diverged": row.diverged} | _monitoring(run))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, lines[0]))
    writer.writerows(map(_cell, line.values()) for line in lines)
    return text.getvalue()
