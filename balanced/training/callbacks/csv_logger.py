"""`logger=csv`: the scalars as a table, beside the run's config.yaml and summary.json."""

import csv
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from balanced.training.callbacks.base import Callback, Run
from balanced.utils.run_folder import write_text

METRICS = "metrics.csv"
Row = Mapping[str, object]


def _line(cells: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()


def _read(path: Path) -> list[dict[str, str]]:
    """The rows, without their empty cells. A killed run may have left half a line at the end, which is dropped."""
    whole = path.read_bytes().rpartition(b"\n")[0].decode("utf-8-sig") if path.exists() else ""
    return [{tag: cell for tag, cell in row.items() if cell} for row in csv.DictReader(io.StringIO(whole))]


class CsvLogger(Callback):
    """The logger that writes metrics.csv, with a row for each logged step and a column for each tag."""

    _last: Row
    _last_start: int  # in bytes, as is `_end`
    _end: int

    def on_start(self, run: Run) -> None:
        self._path = run.folder / METRICS
        self._rewrite([row for row in _read(self._path) if int(row["step"]) <= run.step])  # the rest are taken again

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        again = self._last.get("step") == (step := str(run.step))
        row = {**scalars, **(self._last if again else {}), "step": step}
        if row.keys() - self._columns:
            self._rewrite([*_read(self._path)[: -1 if again else None], row])
            return
        # From the end of the last whole row, in case a full disk has cut one short.
        start, line = self._last_start if again else self._end, _line(map(row.get, self._columns)).encode()
        os.truncate(self._path, start)
        with self._path.open("ab") as file:
            file.write(line)
        self._last, self._last_start, self._end = row, start, start + len(line)

    def _rewrite(self, rows: Sequence[Row]) -> None:
        columns = list(dict.fromkeys(["step", *(tag for row in rows for tag in row)]))
        lines = [_line(columns), *(_line(map(row.get, columns)) for row in rows)]
        write_text(self._path, text := "".join(lines))
        self._columns, self._last, self._end = columns, rows[-1] if rows else {}, len(text.encode())
        self._last_start = self._end - len(lines[-1].encode())
