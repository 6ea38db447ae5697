"""Texts and labels from JSON Lines, or from one JSON array of objects."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from .folders import some
from .records import SETTINGS, Column, Record, position

# What may stand between records: an array's punctuation, a comment, a Markdown fence.
_BETWEEN = re.compile(r"[\s,\[\]]*(?:(?://|```|#).*[\s,\[\]]*)*")


def read_objects(path: Path, content: str, example: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The objects of a file, each with the line on which it starts. `example` shows one, in a message."""
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (gap := _BETWEEN.match(content, end)) and gap.end() < len(content):
        line, start = line + content.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(content, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {line}: the record that starts here is not valid JSON ({error}): mend or remove it"
            ) from None
        if not isinstance(value, dict):
            raise ValueError(f"{path}, line {line}: a record must be an object, as in {example}")
        yield line, value


def read_json_lines(path: Path, content: str, columns: Sequence[Column]) -> Iterator[Record]:
    """The records of a file, with the values of the two keys in `columns`."""

    @lru_cache(maxsize=64)  # most records have the same keys
    def chosen(keys: tuple[str, ...]) -> list[str]:
        found = []
        for setting, column in zip(SETTINGS, columns, strict=True):
            if (index := position(keys, column, setting, f"{path}, line {line}")) is None:
                raise ValueError(
                    f"{path}, line {line}: there is no key {setting}={column}, only {some(list(keys), 10) or 'none'}. "
                    f"Set {setting} to one of those, or mend the line"
                )
            found.append(keys[index])
        return found

    for line, value in read_objects(path, content, '{"text": "Fine", "label": 1}'):
        text, label = chosen(tuple(value))
        yield Record(line, value[text], value[label])
