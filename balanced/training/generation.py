"""Generating text from a padded batch with a Hugging Face model, as each sample would alone."""

from collections.abc import Mapping
from functools import cache
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from balanced.core.batch import cut
from balanced.utils.errors import RunError
from balanced.utils.hugging_face import load_tokenizer

Tokens = list[list[int]]
_LOADING = Lock()  # replicas predict in threads, and transformers imports its modules on first use


def rolled(inputs: Mapping[str, Any], shape: torch.Size, shifts: Tensor) -> dict[str, Any]:
    """`inputs` with each row of the per-token tensors, those of this `shape`, rotated left by its shift."""
    order = (torch.arange(shape[1], device=shifts.device) + shifts[:, None]) % shape[1]

    def per_token(key: str, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[-2:] == shape and not key.startswith("decoder_")

    return {key: x.gather(-1, order.expand_as(x)) if per_token(key, x) else x for key, x in inputs.items()}


def continuations(model: Any, inputs: Mapping[str, Any], lengths: Tensor, settings: Mapping[str, Any]) -> Tokens:
    """What a decoder generates after the first `lengths` tokens of each row, up to the end of its context."""
    ids, longest = inputs["input_ids"], int(lengths.max())
    wanted, context = settings["max_new_tokens"], getattr(model.config, "max_position_embeddings", None)
    if (room := min(wanted, context - longest) if context and context > 0 else wanted) < wanted and len(ids) > 1:
        rows = (slice(row, row + 1) for row in range(len(ids)))  # or one long prompt would cut the others' answers
        return [continuations(model, cut(inputs, row, len(ids)), lengths[row], settings)[0] for row in rows]
    if room < 1:
        return [[]]
    mask = torch.arange(ids.size(1), device=ids.device) < lengths[:, None]
    prompts = rolled({**inputs, "attention_mask": mask.long()}, ids.shape, lengths)  # each now ends at the last column
    prompts = {
        key: x[:, -longest:] if isinstance(x, Tensor) and x.shape == ids.shape else x
        for key, x in prompts.items()
        if key != "position_ids"
    }
    return generated(model, prompts, {**settings, "max_new_tokens": room}, skip=longest)


def generated(model: Any, inputs: Mapping[str, Any], settings: Mapping[str, Any], skip: int) -> Tokens:
    """Each row of `model.generate`, less its first `skip` tokens and whatever follows its end token."""
    config = model.generation_config
    ends = settings.get("eos_token_id", config.eos_token_id)
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    padding = {"pad_token_id": ends[0]} if ends and config.pad_token_id is None else {}
    rows = model.generate(**inputs, **{**padding, **settings})[:, skip:].tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in ends), None)] for row in rows]


@cache
def _tokenizer(name: str) -> Any:
    try:
        return load_tokenizer(name, "task.tokenizer")
    except ValueError as error:
        raise RunError(
            f"task.tokenizer={name}: {error}. With task.tokenizer=null, predictions are token ids."
        ) from None


def decoded(columns: dict[str, Tokens], tokenizer: Any) -> dict[str, Any]:
    """The columns as text, given a tokenizer or its name. With None they stay token ids."""
    if tokenizer is None:
        return columns
    if not hasattr(tokenizer, "decode"):
        with _LOADING:
            tokenizer = _tokenizer(str(tokenizer))
    return {name: [tokenizer.decode(row, skip_special_tokens=True) for row in rows] for name, rows in columns.items()}
