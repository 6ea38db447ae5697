"""A file of texts and labels, read and checked."""

import logging
import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from balanced.utils.errors import one_of

from .decoding import read_text, tidy
from .delimited import read_delimited
from .folders import some
from .json_lines import read_json_lines
from .records import SETTINGS, Column

_NO_VALUE = re.compile(r"|nan|-?inf|#?n/a|null|#(div/0|value|ref|num|null)!|#name\?", re.IGNORECASE)
# pandas writes 1 as 1.0 once a column has had a gap, and NumPy as 1.0e+00. 1.000 may be a thousand, and 1.10 a code.
_FLOAT = re.compile(r"-?[0-9]{1,15}[.,](0{1,2}|0{4,})|-?[0-9](\.[0-9]+)?e\+[01][0-9]", re.IGNORECASE)
_WHOLE = re.compile(r"-?[0-9]{1,18}")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+|[0-9]+,([0-9]{1,2}|[0-9]{4,})|0,[0-9]{3})(e[-+]?[0-9]+)?", re.I)
_WANTED = {
    "class": "not one class. Name its class",
    "number": "not one number without a unit or a thousands separator. Give it one",
    "list": "not a list of classes. List them, as in a|b,",
}
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """A file's texts and labels, with the line on which each row starts. A list of classes has a line for each."""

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
    label_type: str = "class",
) -> Table:
    """Read a CSV, TSV or JSON Lines file, and refuse rows without a text or a label."""
    one_of("data.label_type", label_type, tuple(_WANTED))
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
    table, name_of = Table(path, [], [], []), cache(_number if label_type == "number" else _label_name)
    gaps: list[str] = []
    for record in records:
        words = tidy(str(record.text)).strip() if type(record.text) in (str, int) else ""
        if label_type == "list":
            name = _listed(record.label)
        else:
            name = name_of(str(record.label)) if isinstance(record.label, str | int | float) else None
        if words and name is not None:
            table.lines.append(record.line)
            table.texts.append(words)
            table.labels.append(name)
            continue
        if not gaps:
            cause = (
                f"data.label={label} holds {some([repr(record.label)])}, {_WANTED[label_type]} "
                "or remove the row, or set data.label to another column"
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
    if label_type == "class" and isinstance(label, int) and table.labels.count(table.labels[0]) == 1 and not is_json:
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


def _number(cell: str) -> str | None:
    """A comma is a decimal one, except in 1,234, which may be a thousand."""
    cell = cell.strip().replace("\u2212", "-")
    return str(number) if _NUMBER.fullmatch(cell) and math.isfinite(number := float(cell.replace(",", "."))) else None


def _listed(cell: Any) -> str | None:
    """The classes of a JSON array, or of a cell such as a|b or ['a', 'b']. An empty one has none."""
    if isinstance(cell, str | int):
        cell = [part.strip(" '\"") for part in re.split("[,;|]", str(cell).strip(" []")) if part.strip()]
    if not isinstance(cell, list) or not all(isinstance(each, str | int) for each in cell):
        return None
    names = [_label_name(str(each)) for each in cell]
    if None in names or len(set(names)) < len(names):  # [0, 1, 0] is a row of flags, and no list of classes
        return None
    return "\n".join(map(str, names))


def listed_classes(table: Table, report: bool = False) -> list[str]:
    """`class_names` for a table with a list of classes in each row."""
    rows = [(line, name) for line, names in zip(table.lines, table.labels, strict=True) for name in names.splitlines()]
    return class_names(Table(table.path, [line for line, _ in rows], [], [name for _, name in rows]), report)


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
