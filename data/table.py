"""A file of texts and labels, read and checked."""

import logging
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .decoding import read_text, tidy
from .delimited import read_delimited
from .folders import some
from .json_lines import read_json_lines
from .records import SETTINGS, Column

_NO_VALUE = re.compile(r"|nan|-?inf|#?n/a|null|#(div/0|value|ref|num|null)!|#name\?", re.IGNORECASE)
# pandas writes 1 as 1.0 once a column has had a gap, and NumPy as 1.0e+00. 1.000 may be a thousand, and 1.10 a code.
_FLOAT = re.compile(r"-?[0-9]{1,15}[.,](0{1,2}|0{4,})|-?[0-9](\.[0-9]+)?e\+[01][0-9]", re.IGNORECASE)
_WHOLE = re.compile(r"-?[0-9]{1,18}")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """A file's texts and labels, with the line on which each row starts."""

    path: Path
    lines: list[int]
    texts: list[str]
    labels: list[str]


def read_table(
    path: Path,
    text: Column = "text",
    label: Column = "label",
    separator: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Read a CSV, TSV or JSON Lines file, and refuse rows without a text or a label."""
    columns = text, label
    for setting, column in zip(SETTINGS, columns, strict=True):
        if type(column) not in (str, int):
            raise ValueError(f"{setting}={column!r} must be one column's name or number")
    if text == label:
        raise ValueError(f"data.text and data.label are both {text}: name two columns")
    if path.is_dir():
        raise ValueError(f"{path} is a folder: give a CSV, TSV or JSON Lines file")
    content = read_text(path, encoding)
    if not content or content.isspace():
        raise ValueError(f"{path} is empty: give a file of texts and labels")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'[\s\[]*\{\s*"', content)
    records = read_json_lines(path, content, columns) if is_json else read_delimited(path, content, columns, separator)
    table, name_of = Table(path, [], [], []), cache(_label_name)
    gaps: list[str] = []
    for record in records:
        words = tidy(str(record.text)).strip() if type(record.text) in (str, int) else ""
        name = name_of(str(record.label)) if isinstance(record.label, str | int | float) else None
        if words and name is not None:
            table.lines.append(record.line)
            table.texts.append(words)
            table.labels.append(name)
            continue
        if not gaps:
            cause = (
                f"data.label={label} holds {some([repr(record.label)])}, not one class. "
                "Name its class or remove the row, or set data.label to another column"
                if words
                else f"data.text={text} holds {some([repr(record.text)])}, not a text. "
                "Fill it in or remove the row, or set data.text to another column"
            )
        gaps.append(str(record.line))
    if gaps:  # all at once, or the user would mend one row for each start
        more = f". A text or a label is also missing on line(s) {some(gaps[1:], 10)}" if gaps[1:] else ""
        raise ValueError(f"{path}, line {gaps[0]}: {cause}{more}")
    if not table.lines:
        raise ValueError(f"{path} has no rows of data: give a file of texts and labels")
    if isinstance(label, int) and table.labels.count(table.labels[0]) == 1 and not is_json:
        raise ValueError(
            f"{path}, line {table.lines[0]}: no other row has the label {some([repr(table.labels[0])])}, so this looks "
            "like a header. Set data.text and data.label to the columns' names; if it is data, move the row down"
        )
    return table


def _label_name(cell: str) -> str | None:
    name = " ".join(unicodedata.normalize("NFKC", cell).split())
    if _NO_VALUE.fullmatch(name):
        return None
    if name.lower() in ("true", "false"):  # spreadsheets write them in capitals
        return name.lower()
    if _FLOAT.fullmatch(name) and (number := float(name.replace(",", "."))).is_integer():
        return str(int(number))
    return name


def class_names(table: Table, report: bool = False) -> list[str]:
    """The labels in sorted order, by value if all are whole numbers."""
    counts = Counter(table.labels)
    first = dict(zip(reversed(table.labels), reversed(table.lines), strict=True))
    lone = [name for name, count in counts.items() if count == 1]
    if len(counts) < 2 or len(lone) > len(table.labels) / 2:
        raise ValueError(
            f"{table.path} has {len(counts):,} distinct label(s) in {len(table.labels):,} rows ({some(list(counts))}): "
            "set data.label to a column with two or more classes, each of several rows"
        )
    spellings: dict[str, str] = {}
    for name in counts:
        if (other := spellings.setdefault(name.casefold().rstrip(".\u3002"), name)) != name:
            raise ValueError(
                f"{table.path}, line {first[name]}: the label {name!r} may or may not be line {first[other]}'s "
                f"{other!r}. In the column data.label, spell one class in one way, and two classes more differently"
            )
    others = [name for name in counts if not _WHOLE.fullmatch(name)]
    if others and all(counts[name] == 1 for name in others):
        raise ValueError(
            f"{table.path}, line {first[others[0]]}: the label {some([repr(others[0])])} occurs only here, and the "
            "classes in data.label are whole numbers: correct it, or remove the row"
        )
    if lone and report:
        rows = [f"{name!r} (line {first[name]})" for name in lone]
        log.warning("%s has labels with one row only, which may be typing mistakes: %s.", table.path, some(rows))
    return sorted(counts) if others else sorted(counts, key=lambda name: (int(name), name))
