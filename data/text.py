"""Text for language models."""

import copy
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, count
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from balanced.utils.cache import once
from balanced.utils.errors import one_of, whole_number

from .decoding import check_size, is_text, read_text, tidy
from .folders import some, walk
from .settings import check_part, existing

IGNORED = -100
UNKNOWN = "<unk>"
MAX_FILES = 200_000
_WORD = re.compile(r"\w+|[^\w\s]")
# Scripts that put no space between words: Thai and Lao, Burmese, Khmer, kana, and the Chinese characters.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u30ff\uff66-\uff9f\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
)
log = logging.getLogger(__name__)


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Runs of `context` tokens, each with the next tokens as targets. Every tenth run is in `val`.

    `tokens` holds the vocabulary by id, the most frequent first.
    """

    def __init__(self, tokens: Iterable[str], part: str, context: int, max_vocab: int | None = None) -> None:
        check_part(part)
        whole_number("data.context", context, 1)
        if max_vocab is not None:
            whole_number("data.max_vocab", max_vocab, 2)
        self.tokens, self.ids = _numbered(tokens, max_vocab)
        self.vocab, self.context = len(self.tokens), context
        if len(self.ids) < (least := 9 * context + 2):
            raise ValueError(
                f"the text has {len(self.ids):,} tokens, but data.context={context} needs {least:,} "
                "to leave some for validation: give data.path more text, or lower data.context"
            )
        self.starts = self._starts(part)

    def _starts(self, part: str) -> np.typing.NDArray[np.int_]:
        starts = np.arange(0, len(self.ids) - 1, self.context)
        return np.compress((np.arange(len(starts)) % 10 == 9) == (part == "val"), starts)

    def _as_val(self) -> "Windows":
        val = copy.copy(self)
        val.starts = self._starts("val")
        return val

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self.starts[index]
        run = self.ids[start : start + self.context + 1]
        # The last run is padded, so that no token is dropped.
        inputs, targets = np.zeros(self.context, np.int64), np.full(self.context, IGNORED, np.int64)
        inputs[: len(run) - 1], targets[: len(run) - 1] = run[:-1], run[1:]
        return torch.from_numpy(inputs), torch.from_numpy(targets)


def _numbered(tokens: Iterable[str], max_vocab: int | None) -> tuple[list[str], np.typing.NDArray[np.int32]]:
    """The vocabulary and the text's ids. The tokens stream through: as a list they would take 60 bytes each."""
    arrival: dict[str, int] = defaultdict(count().__next__)
    ids = np.fromiter(map(arrival.__getitem__, tokens), np.int32)
    counts = np.zeros(len(arrival), np.int64)
    np.add.at(counts, ids, 1)  # bincount would copy the ids at twice their size
    by_frequency, names = np.argsort(-counts, kind="stable"), list(arrival)
    vocabulary, rank = [names[i] for i in by_frequency], np.argsort(by_frequency).astype(np.int32)
    if max_vocab is not None and len(vocabulary) > max_vocab:
        vocabulary, rank = [*vocabulary[: max_vocab - 1], UNKNOWN], rank.clip(max=max_vocab - 1)
    return vocabulary, rank[ids]


def pydoc(part: str, context: int = 64) -> Windows:
    """The language reference that ships with Python, by words. It varies a little between Python versions."""
    from pydoc_data.topics import topics

    # Some topics repeat others' paragraphs, which would leak into validation.
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    return Windows(_WORD.findall("\n".join(paragraphs)), part, context)


def corpus(
    part: str,
    path: str | None = None,
    unit: str = "words",
    context: int = 64,
    max_vocab: int | None = 30_000,
    encoding: str | None = None,
) -> Windows:
    """A text file, or the text files of a folder one after another."""
    check_part(part)
    one_of("data.unit", unit, ("words", "characters"))
    source = existing("data.path", path, "a text file or a folder of them")
    files = once(_text_files, source) if source.is_dir() else [source]
    windows = once(_training_windows, files, unit, context, max_vocab, encoding)
    if part == "val":
        return windows._as_val()
    log.info("%s %s in %d file(s), with a vocabulary of %d", f"{len(windows.ids):,}", unit, len(files), windows.vocab)
    if windows.tokens[-1] == UNKNOWN:
        rare = np.count_nonzero(windows.ids == windows.vocab - 1) / len(windows.ids)
        log.info("%.1f%% of them are too rare for data.max_vocab=%d, and read as %s", 100 * rare, max_vocab, UNKNOWN)
    return windows


def _training_windows(
    files: list[Path], unit: str, context: int, max_vocab: int | None, encoding: str | None
) -> Windows:
    texts = (_plain(read_text(file, encoding)) for file in files)
    return Windows(chain.from_iterable(map(_words, texts) if unit == "words" else texts), "train", context, max_vocab)


def _text_files(folder: Path) -> list[Path]:
    files, skipped, size = [], [], 0
    for number, path in enumerate(walk(folder), 1):
        if number > MAX_FILES:
            raise ValueError(f"data.path={folder} has over {MAX_FILES:,} files, the limit: join them, or use fewer")
        if not path.is_file() or not is_text(path):
            skipped.append(str(path.relative_to(folder)))
        else:
            files.append(path)
            check_size(folder, size := size + path.stat().st_size)
    if not files:
        raise ValueError(f"data.path={folder} holds no plain text file: unpack or convert its files, or give another")
    if skipped:
        log.warning("Skipped in %s, as not plain text: %s.", folder, some(skipped))
    return files


def _plain(text: str) -> str:
    """Without the spaces and blank lines that editors leave at the ends."""
    text = "\n".join(line.rstrip() for line in tidy(text).split("\n")).strip("\n")
    return text and text + "\n"


def _words(text: str) -> Iterator[str]:
    # To `re`, a vowel sign of Hindi or Arabic is no letter, and would cut its word in two.
    marks = "" if text.isascii() else "".join(sorted(c for c in set(text) if unicodedata.category(c)[0] == "M"))
    letters = rf"[^\W{_UNSPACED}]"
    word = rf"{letters}+(?:[{marks}]+{letters}*)*|\S[{marks}]*" if marks else rf"{letters}+|\S"
    return map(re.Match.group, re.finditer(word, text))
