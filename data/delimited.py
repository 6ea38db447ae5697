"""Texts and labels from CSV and TSV files."""

import csv
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .decoding import MAX_BYTES
from .folders import some
from .records import SETTINGS, Column, Record, position

_SEPARATORS = "\t,;|"
_TOP = 100  # lines in which the header is looked for
_WIDEST = 20_000  # characters of each, so that a file of one endless line is refused quickly
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
log = logging.getLogger(__name__)
Row = tuple[int, list[str]]  # the line on which it starts, and its cells


@dataclass(frozen=True)
class _Layout:
    """How a file's lines are cut, and which columns hold the text and the label."""

    separator: str
    skip: int  # lines before the first row of data
    header: list[str] | None
    width: int
    positions: list[int]


def read_delimited(path: Path, content: str, columns: Sequence[Column], separator: str | None) -> list[Record]:
    """The records of a CSV or TSV file. Without a `separator`, it is found from the first lines."""
    lines = content.rstrip("\n").removesuffix("\n```").split("\n")  # the fence of a table copied from Markdown
    before = csv.field_size_limit(MAX_BYTES)  # the default refuses a long document
    try:
        find = _by_numbers if all(isinstance(column, int) for column in columns) else _by_header
        layout = find(path, lines, columns, _candidates(lines[0], separator))
        return list(_records(path, lines, layout))
    finally:
        csv.field_size_limit(before)


def _candidates(first_line: str, separator: str | None) -> str:
    if separator is None:
        return told[1] if (told := re.fullmatch(r'"?sep=(.)"?', first_line)) else _SEPARATORS  # Excel's hint
    if separator in ("tab", "\\t"):
        return "\t"
    if not isinstance(separator, str) or len(separator) != 1 or separator in '"\n ':
        raise ValueError(f"data.separator={separator!r} must be tab or one character, and no quote or space")
    return separator


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _filled(cells: list[str]) -> int:
    """How many cells there are without the empty ones at the end."""
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1].strip()), 0)


def _by_header(path: Path, lines: list[str], columns: Sequence[Column], separators: str) -> _Layout:
    """The header is the first line that names both columns, and the separator is the one with which it does."""
    nearest: tuple[tuple[int, int], int, list[str], list[str]] | None = None
    for number, line in enumerate(lines[:_TOP], 1):
        for separator in separators:
            cells = _cells(line[:_WIDEST], separator)
            found = [position(cells, c, s, f"{path}, line {number}") for s, c in zip(SETTINGS, columns, strict=True)]
            if len(positions := [index for index in found if index is not None]) == len(columns):
                return _Layout(separator, number, cells, _filled(cells), positions)
            likeness = len(positions), min(_filled(cells), 2)
            if nearest is None or likeness > nearest[0]:
                missing = [f"{s}={c}" for s, c, index in zip(SETTINGS, columns, found, strict=True) if index is None]
                nearest = likeness, number, cells, missing
    assert nearest is not None
    _, number, cells, missing = nearest
    raise ValueError(
        f"{path} has no header with {' or '.join(missing)} in its first {_TOP} lines. Line {number} has the columns "
        f"{some([repr(cell) for cell in cells], 10)}. Set data.text and data.label to the columns' names or, if there "
        "is no header, both to numbers from 1. If the columns are cut wrongly, set data.separator"
    )


def _by_numbers(path: Path, lines: list[str], columns: Sequence[Column], separators: str) -> _Layout:
    """Without a header, the separator is the one that gives the first rows the same number of cells."""
    positions, skip = [int(column) - 1 for column in columns], int(lines[0].startswith(("sep=", "```")))
    if min(positions) < 0:
        raise ValueError(f"data.text={columns[0]} and data.label={columns[1]}: columns are numbered from 1")
    widths = {}
    for separator in separators:
        with suppress(ValueError):  # with the wrong separator, quotes seem misplaced
            rows = (cells for _, cells in _rows(path, lines, separator, skip) if _filled(cells))
            counts = [len(cells) for cells in islice(rows, _TOP)]
            if counts and (len(separators) == 1 or len(set(counts)) == 1) and counts[0] > max(positions):
                widths[separator] = counts[0]
    if len(widths) != 1 and "\t" not in widths:  # a text may well hold one comma each time, but hardly a tab
        cause = f"{' and '.join(map(repr, widths))} both give" if widths else f"none of {separators!r} gives"
        raise ValueError(
            f"{path}, from line {skip + 1}: {cause} rows of one length with a column {max(positions) + 1}. "
            "Set data.separator, as in data.separator=tab, and remove any title. Or give the columns a header"
        )
    separator, width = next(iter(widths.items()))
    return _Layout(separator, skip, None, width, positions)


def _rows(path: Path, lines: list[str], separator: str, skip: int) -> Iterator[Row]:
    body = lines[skip:]
    if separator == "\t" and _has_bare_quotes(body):
        yield from ((number, line.split("\t")) for number, line in enumerate(body, skip + 1))
        return
    reader = csv.reader((line + "\n" for line in body), delimiter=separator, skipinitialspace=True, strict=True)
    number = skip + 1
    try:
        for cells in reader:
            yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {number}: a quote is not closed where its cell ends ({error}). "
            'Put the whole cell in quotes, and write each " inside it as ""'
        ) from None


def _has_bare_quotes(lines: list[str]) -> bool:
    """Many TSV files quote nothing. Read as CSV, a text that opens with a quote would swallow the rows after it."""
    filled = [line for line in lines if line.strip()]
    if len({line.count("\t") for line in filled}) != 1:
        return False  # so some cell spans lines, or holds a tab
    cells = (cell.strip() for line in filled if '"' in line for cell in line.split("\t"))
    return any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)


def _records(path: Path, lines: list[str], layout: _Layout) -> Iterator[Record]:
    text, label = layout.positions
    usual = len(layout.header) if layout.header else layout.width
    spilled: Row | None = None
    labels: set[str] = set()
    multiline: list[Row] = []
    padded = True  # every row so far ends in a spare separator, as some programs write them
    for number, cells in _rows(path, lines, layout.separator, layout.skip):
        filled = _filled(cells)
        if not filled or cells == layout.header:  # joined files repeat the header
            continue
        if filled > layout.width or len(cells) <= max(text, label):
            raise _misfit(path, layout, (number, cells))
        # The rest of an unquoted text can hide in a later column that is mostly empty.
        padded = padded and len(cells) > usual
        if not spilled and len(cells) > usual and filled > max(text, label) + 1:
            spilled = number, cells
        if spilled and not padded:
            raise _misfit(path, layout, spilled)
        labels.add(cells[label].strip())
        if any("\n" in cell for cell in cells):
            multiline.append((number, cells))
        yield Record(number, cells[text], cells[label])
    _warn_of_swallowed_rows(path, lines, layout, multiline, labels)


def _warn_of_swallowed_rows(path: Path, lines: list[str], layout: _Layout, rows: list[Row], labels: set[str]) -> None:
    """A stray quote that a later one happens to close is valid CSV, and makes one cell of all the rows between.

    Such lines have the table's columns and a known label, which the lines of a long text seldom have.
    """
    label, found = layout.positions[1], []
    for number, cells in rows:
        spanned = lines[number - 1 : number + sum(cell.count("\n") for cell in cells)]
        split = [line.split(layout.separator) for line in spanned if line.strip()]
        whole = [parts for parts in split if len(parts) >= layout.width]
        # Counted from the end too, as an unquoted text may hold separators.
        known = sum(not labels.isdisjoint({p[label].strip(), p[label - layout.width].strip()}) for p in whole)
        regular = sum(len(parts) == layout.width and not parts[label].startswith(" ") for parts in whole)
        repeated = len({parts[label] for parts in whole}) <= len(whole) / 4  # a class may lie wholly inside
        if (known >= 2 and known > 0.6 * len(split)) or (repeated and regular >= max(10, 0.9 * len(split))):
            found.append(f"line {number} (to line {number + len(spanned) - 1})")
    if found:
        log.warning(
            "%s, %s: one quoted cell spans lines that look like rows, and they are read as one sample. "
            'If a text only starts with a quote, put it in quotes and write each " inside it as "".',
            path,
            some(found),
        )


def _misfit(path: Path, layout: _Layout, row: Row) -> ValueError:
    return ValueError(
        f"{path}, line {row[0]}: the row has {len(row[1])} cell(s), but the table has {layout.width} columns. "
        f"Put a text that holds {layout.separator!r} or a line break in quotes, and remove notes among the rows"
    )
