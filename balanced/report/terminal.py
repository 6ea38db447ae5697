"""Text for a terminal: aligned tables, and characters that it cannot show."""

import os
import unicodedata
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TextIO


def printable(text: str) -> str:
    """`text` with its control characters escaped. A folder's name may hold a line break or a terminal's codes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def discard_output(stream: TextIO) -> None:
    """Send a stream whose reader has gone to the null device, so that the run can go on."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def encodable(text: str, stream: TextIO) -> str:
    """`text` as `stream` can print it. Our own two symbols get stand-ins as wide, so that columns stay straight."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    if "utf" not in encoding.lower():
        text = text.replace(" ± ", "+/-").replace("█", "#")
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str, stream: TextIO) -> None:
    """Print `text` at once, whatever the stream's encoding."""
    print(encodable(text, stream), file=stream, flush=True)


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def format_table(rows: Sequence[Sequence[str]], right: Container[int] = (), rule: bool = False) -> str:
    """`rows` in columns, of which those in `right` are right-aligned. `rule` underlines the first row."""
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        cells = list(map(printable, column))
        width = max(map(_width, cells))
        align = str.rjust if index in right else str.ljust
        head, *body = (align(cell, width + len(cell) - _width(cell)) for cell in cells)
        columns.append([head, *["-" * width] * rule, *body])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
