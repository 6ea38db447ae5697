"""From runs to a table in the console, and to the page with its CSV and JSON."""

import sys
from collections.abc import Sequence
from pathlib import Path

from balanced.report import exports
from balanced.report.findings import warnings
from balanced.report.page import page
from balanced.report.rows import make_rows
from balanced.report.runs import RunRecord
from balanced.report.table import console_text
from balanced.report.terminal import printable, say
from balanced.utils.errors import SettingError

REPORT = "report.html"
_WAY_OUT = "Give balanced compare another --out FILE.html."


def _check_ours(path: Path, start: str) -> None:
    """Refuse to overwrite a file of the user's that happens to lie beside the page."""
    if path.exists():
        with path.open("rb") as file:
            if file.read(len(start)) not in (start.encode(), b""):
                raise SettingError(f"{path} is not from an earlier report, and would be overwritten. {_WAY_OUT}")


def publish(runs: Sequence[RunRecord], out: Path, title: str) -> None:
    """Print the table, and write the page to `out` with its CSV and JSON beside it."""
    rows = make_rows(runs)
    say(console_text(rows), sys.stdout)
    for warning in warnings(rows):
        say(f"Warning: {printable(warning)}", sys.stderr)
    table, data = out.with_suffix(".csv"), out.with_suffix(".json")
    files = {out: page(rows, title), table: exports.csv_text(rows), data: exports.json_text(rows)}
    try:
        _check_ours(table, exports.CSV_START)
        _check_ours(data, exports.JSON_START)
        out.parent.mkdir(parents=True, exist_ok=True)
        for path, text in files.items():
            path.write_bytes(text.encode(errors="backslashreplace"))
    except OSError as error:
        raise SettingError(f"Cannot write {error.filename or out}: {error.strerror}. {_WAY_OUT}") from None
    say(printable(f"Report: {out} (with {table.name} and {data.name})"), sys.stdout)
