"""Listing a folder in one order on every system, without what the system itself put there."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path

_CLUTTER = frozenset({"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"})


def name_of(path: Path) -> str:
    """A file's name with composed accents, which macOS stores apart."""
    return unicodedata.normalize("NFC", path.name)


def entries(folder: Path) -> list[Path]:
    """A folder's entries by name, without hidden files and the system's own."""
    kept = (path for path in folder.iterdir() if not path.name.startswith(".") and path.name.lower() not in _CLUTTER)
    return sorted(kept, key=name_of)


def walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file at any depth. Links are followed, except back up the tree."""
    if (real := folder.resolve()) in above:
        return
    for path in entries(folder):
        if path.is_dir():
            yield from walk(path, above | {real})
        else:
            yield path


def some(names: list[str], most: int = 3) -> str:
    """The start of a list, for a message."""
    shown = ", ".join(name if len(name) <= 80 else f"{name[:77]}..." for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")
