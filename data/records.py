"""What the readers of tables and of JSON Lines have in common."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

Column = str | int  # a name, or a position from 1 in a table without a header
SETTINGS = ("data.text", "data.label")


class Record(NamedTuple):
    """One row's text and label, as the file has them."""

    line: int
    text: Any
    label: Any


def folded(name: object) -> str:
    """A column's name without its case and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def position(names: Sequence[str], wanted: Column, setting: str, where: str) -> int | None:
    """Which of `names` is the wanted one. An exact match settles a choice between `Text` and `text`."""
    key = folded(wanted)
    matches = [i for i, name in enumerate(names) if folded(name) == key]
    if len(matches) > 1:
        exact = [i for i in matches if names[i] == wanted]
        if len(exact) != 1:
            raise ValueError(f"{where}: {len(matches)} columns are called {setting}={wanted}: rename all but one")
        return exact[0]
    return matches[0] if matches else None
