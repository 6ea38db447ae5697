"""Chats for supervised fine-tuning of a Hugging Face causal language model."""

import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

from balanced.utils.cache import once
from balanced.utils.errors import whole_number

from .chat_template import ChatTemplate, Ids, Mask
from .conversations import Chat, read_chats
from .folders import some
from .holdout import held_out
from .padding import padded_length
from .settings import check_part, existing
from .text import IGNORED

_WANTED = "a JSON Lines file of chats"
_DEFAULT_LENGTH = 2048
log = logging.getLogger(__name__)


class Chats(Dataset[dict[str, Tensor]]):
    """Samples of `input_ids` and `labels`, which repeat the answers' tokens and are -100 elsewhere."""

    def __init__(
        self,
        part: str,
        tokenizer: str | None,
        path: str | None = None,
        val_path: str | None = None,
        template: str | None = None,
        max_length: int | None = None,
        encoding: str | None = None,
    ) -> None:
        check_part(part)
        if max_length is not None:
            whole_number("data.max_length", max_length, 2, ", or null")
        apart = part == "val" and val_path is not None
        file = existing("data.val_path", val_path, _WANTED) if apart else existing("data.path", path, _WANTED)
        chats = once(read_chats, file, encoding)
        if val_path is None:
            chosen = held_out([json.dumps(chat.messages, sort_keys=True) for chat in chats], [0] * len(chats))
            if not any(chosen):
                raise ValueError(f"{file} has only one distinct chat: add more, or give data.val_path for validation")
            chats = [chat for chat, in_val in zip(chats, chosen, strict=True) if in_val == (part == "val")]
        if tokenizer is None:
            raise ValueError("data=chat needs a tokenizer: use model=causal_lm, or name one with data.tokenizer")
        chat_template = once(ChatTemplate, tokenizer, template)
        self.tokenizer = chat_template.tokenizer
        self.vocab, self._pad = len(self.tokenizer), self.tokenizer.pad_token_id
        self.context = _length(tokenizer, self.tokenizer.model_max_length, max_length)
        self.samples = _encoded(chats, chat_template, self.context, file, part)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        ids, answers = map(torch.tensor, self.samples[index])
        return {"input_ids": ids.long(), "labels": ids.long().where(answers, IGNORED)}

    def collate(self, samples: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        """A batch that is padded on the right, to one of a few lengths."""
        ids, labels = ([sample[key] for sample in samples] for key in ("input_ids", "labels"))
        length = padded_length(max(map(len, ids)), self.context)

        def padded(rows: list[Tensor], value: int) -> Tensor:
            return torch.stack([F.pad(row, (0, length - len(row)), value=value) for row in rows])

        return {
            "input_ids": padded(ids, self._pad),
            "attention_mask": padded([torch.ones_like(row) for row in ids], 0),
            "labels": padded(labels, IGNORED),
        }


def _length(name: str, context: int, asked: int | None) -> int:
    """The most tokens of a chat. A tokenizer need not know its model's context, nor come with a model."""
    from transformers import AutoConfig

    with suppress(OSError, ValueError):
        config = AutoConfig.from_pretrained(str(name), trust_remote_code=False).get_text_config()
        context = max(getattr(config, "max_position_embeddings", None) or 0, 0) or context
    if asked is not None and asked > context:
        raise ValueError(f"data.max_length={asked} is more than {name} takes: use {context} or less")
    return asked or min(context, _DEFAULT_LENGTH)


def _encoded(chats: list[Chat], template: ChatTemplate, length: int, file: Path, part: str) -> list[tuple[Ids, Mask]]:
    samples, cut, dropped, longest = [], [], [], 0
    for chat in chats:
        try:
            ids, answers = template.encode(chat)
        except Exception as error:  # a template may raise anything, as for roles that do not alternate
            raise ValueError(
                f"{file}, line {chat.line}: the chat template cannot take this chat ({error}). Mend the line or "
                "remove it, or give another template with data.template"
            ) from None
        end = int(answers.nonzero()[0][-1]) + 1  # what follows the last answer changes no loss
        longest = max(longest, end)
        if not answers[1:length].any():
            dropped.append(str(chat.line))
            continue
        if end > length:
            cut.append(str(chat.line))
        samples.append((ids[:length].copy(), answers[:length].copy()))
    whose = f"of the {len(chats):,} chats for {'training' if part == 'train' else 'validation'}"
    if not samples:
        raise ValueError(f"none {whose} in {file} reaches an answer within data.max_length={length}: raise it")
    for lines, fate in (cut, "are cut"), (dropped, "are left out, as they reach no answer"):
        if lines:
            log.warning(
                "%s %s %s at data.max_length=%d tokens: %s, line(s) %s. The longest has %d.",
                *(f"{len(lines):,}", whose, fate, length, file, some(lines, 10), longest),
            )
    log.info(
        "%s: %s chats for %s, with %s tokens, of which the loss counts the answers' %s.",
        *(file, f"{len(samples):,}", "training" if part == "train" else "validation"),
        *(f"{sum(len(ids) for ids, _ in samples):,}", f"{sum(int(mask.sum()) for _, mask in samples):,}"),
    )
    return samples
