"""Labelled texts for a Hugging Face encoder."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from balanced.utils.cache import once
from balanced.utils.errors import whole_number
from balanced.utils.hugging_face import load_tokenizer

from .folders import some
from .holdout import held_out
from .padding import padded_length
from .records import Column
from .settings import check_part, existing
from .table import Table, class_names, listed_classes, read_table

_WANTED = "a CSV, TSV or JSON Lines file of texts and labels"
log = logging.getLogger(__name__)


class Sentences(Dataset[tuple[str, Any]]):
    """Samples of (text, label). `classes` holds the labels' names in order, or for a number its column's name."""

    def __init__(
        self,
        part: str,
        tokenizer: str | None,
        path: str | None = None,
        val_path: str | None = None,
        text: Column = "text",
        label: Column = "label",
        max_length: int = 256,
        separator: str | None = None,
        encoding: str | None = None,
        label_type: str = "class",
    ) -> None:
        check_part(part)
        whole_number("data.max_length", max_length, 3)  # a token between the two special ones
        reading = text, label, separator, encoding, label_type
        table = once(read_table, existing("data.path", path, _WANTED), *reading)
        if label_type == "number":
            self.classes = [str(label)]
        else:
            self.classes = (listed_classes if label_type == "list" else class_names)(table, report=part == "train")
        if part == "val" and val_path is not None:
            table = read_table(existing("data.val_path", val_path, _WANTED), *reading)
        labels = _targets(table, self.classes, label_type)
        self.samples = list(zip(table.texts, labels, strict=True))
        if val_path is None:
            chosen = held_out(table.texts, labels if label_type == "class" else [0] * len(labels))
            self.samples = [s for s, in_val in zip(self.samples, chosen, strict=True) if in_val == (part == "val")]
        self.collate = once(_PaddingCollator, tokenizer, max_length)
        self.tokenizer = self.collate.tokenizer
        if part == "train":
            if label_type != "number":
                log.info("Classes, from label 0: %s", some(self.classes, 20))
            self.collate.report([text for text, _ in self.samples[:: len(self.samples) // 200 + 1]])

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[str, Any]:
        return self.samples[index]


def _targets(table: Table, classes: list[str], label_type: str) -> list[Any]:
    """Each row's number, the index of its class, or for a list of classes a 1 or 0 for each."""
    if label_type == "number":
        return [float(cell) for cell in table.labels]
    numbers = {name: number for number, name in enumerate(classes)}
    rows = [cell.splitlines() for cell in table.labels]
    for line, names in zip(table.lines, rows, strict=True):
        if unknown := next((name for name in names if name not in numbers), None):
            raise ValueError(
                f"{table.path}, line {line}: the label {unknown!r} is not among those of data.path "
                f"({some(classes, 10)}): correct it, or remove the row"
            )
    if label_type == "list":
        return [[int(name in names) for name in classes] for names in rows]
    return [numbers[name] for name in table.labels]


def _positions(name: str) -> int | None:
    """How many tokens the model surely takes, if the tokenizer comes with one. RoBERTa's first two are reserved."""
    from transformers import AutoConfig

    with suppress(OSError, ValueError, AttributeError, TypeError):
        config = AutoConfig.from_pretrained(str(name), trust_remote_code=False).get_text_config()
        return int(config.max_position_embeddings) - 2 if config.max_position_embeddings > 2 else None
    return None


class _PaddingCollator:
    """Tokenizes a batch and pads it to one of a few lengths. The mask hides the padding, so results do not change."""

    def __init__(self, name: str | None, max_length: int) -> None:
        if name is None:
            raise ValueError("data=table needs a tokenizer: use model=encoder, or name one with data.tokenizer")
        self.tokenizer = load_tokenizer(name, "data=table")
        if self.tokenizer.pad_token is None:
            raise ValueError(f"{name} has no padding token: set model.name to an encoder such as BERT or RoBERTa")
        if max_length > (most := self.tokenizer.model_max_length):
            raise ValueError(f"data.max_length={max_length} is more than {name} takes: use {most} or less")
        self.name, self.max_length = name, max_length
        self._most_padded = min(max_length, _positions(name) or max_length)

    def __call__(self, samples: Sequence[tuple[str, Any]]) -> dict[str, Tensor]:
        texts, labels = zip(*samples, strict=True)
        dtype = torch.float64 if isinstance(labels[0], float) else None  # the trainer casts it to the model's
        encoded = self._encode(list(texts))
        length = padded_length(max(map(len, encoded["input_ids"])), self._most_padded)
        padded = self.tokenizer.pad(dict(encoded), padding="max_length", max_length=length, verbose=False)
        # NumPy reads nested lists many times faster than torch and the tokenizer do.
        inputs = {name: torch.from_numpy(np.array(rows, dtype=np.int64)) for name, rows in padded.items()}
        return inputs | {"labels": torch.tensor(labels, dtype=dtype)}

    def _encode(self, texts: list[str], **options: Any) -> Any:
        return self.tokenizer(texts, truncation=True, max_length=self.max_length, **options)

    def report(self, texts: list[str]) -> None:
        """Say how much of these texts the model will not see."""
        rows = self._encode(texts)["input_ids"]
        if full := sum(len(row) == self.max_length for row in rows):
            log.info(
                "About %.0f%% of the texts are cut at data.max_length=%d.", 100 * full / len(rows), self.max_length
            )
        unknown = sum(row.count(self.tokenizer.unk_token_id) for row in rows) / sum(map(len, rows))
        if unknown > 0.05:
            log.warning(
                "About %.0f%% of the tokens are unknown to %s: set model.name to a model for the texts' language, "
                "such as FacebookAI/xlm-roberta-base.",
                100 * unknown,
                self.name,
            )
