"""Tasks whose targets are tokens: causal language modelling, and sequence to sequence."""

import inspect
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from balanced.replication.sync_batchnorm.moments import wide_dtype
from balanced.training.generation import continuations, decoded, generated, rolled
from balanced.training.task_parts import (
    IGNORED,
    bare,
    counted_probabilities,
    labelled,
    logits_of,
    masked_rows,
    settable,
    shape_of,
    unpack,
)
from balanced.training.tasks import Classification
from balanced.utils.errors import RunError

_GREEDY = {"max_new_tokens": 128, "do_sample": False}
_ROUTER_WEIGHTS = {"aux_loss": "router_aux_loss_coef", "z_loss": "router_z_loss_coef"}
_LARGEST_EXPONENT = math.log(sys.float_info.max)


class _Call(NamedTuple):
    """The model's arguments, and the target of each position of its output."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: Tensor


@settable
@dataclass(frozen=True)
class _NextToken(Classification):
    """Cross-entropy of each next token. A subclass says how a batch becomes a call of the model."""

    tokenizer: Any = field(default=None, hash=False)
    generation: Mapping[str, Any] = field(default_factory=dict, hash=False)
    option: ClassVar[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.generation, Mapping):
            raise ValueError(f"task.generation={self.generation!r} must be a dict of arguments for generate()")

    def _score(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        args, kwargs, targets = self._call(bare(model), batch)
        output = model(*args, **kwargs)
        logits, targets = self._logits(output, targets).flatten(0, 1), targets.flatten().long()
        casts = torch.is_autocast_enabled(logits.device.type)  # without it, frozen weights may be in half precision
        loss = self._loss(logits if casts else logits.to(wide_dtype(logits)), targets)
        count, metrics = (targets != IGNORED).sum(), {"accuracy": (logits.argmax(1) == targets).sum()}
        if terms := _router_losses(bare(model), output):
            metrics["router_loss"] = torch.stack(terms).sum().to(loss.dtype) * count
            loss = loss + metrics["router_loss"]
        return loss, count, metrics

    def derived_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """The perplexity of the whole set. A smoothed loss is no likelihood, so it gives none."""
        if "loss" not in means or self.label_smoothing:
            return {}
        entropy = means["loss"] - means.get("router_loss", 0.0)
        return {"perplexity": math.inf if entropy > _LARGEST_EXPONENT else math.exp(entropy)}

    def metric_inputs(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Probabilities [N, vocabulary] and targets [N], with a row for each token that counts."""
        args, kwargs, targets = self._call(bare(model), batch)
        return counted_probabilities(self._logits(model(*args, **kwargs), targets), targets)

    def predict(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """What the model generates or, if it has no `generate`, its likeliest token for each target."""
        if hasattr(bare(model), "generate") and hasattr(bare(model), "generation_config"):
            return decoded(self._generate(bare(model), batch, {**_GREEDY, **self.generation}), self.tokenizer)
        args, kwargs, targets = self._call(bare(model), batch)
        best, counted = self._logits(model(*args, **kwargs), targets).argmax(-1), targets != IGNORED
        columns = {"prediction": masked_rows(best, counted), "target": masked_rows(targets, counted)}
        return decoded(columns, self.tokenizer)

    def _logits(self, output: Any, targets: Tensor) -> Tensor:
        logits = output[0] if type(output) is tuple else logits_of(output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != targets.shape or targets.dim() != 2:
            raise RunError(
                f"task={self.option} needs logits [batch, tokens, vocabulary] for its targets {shape_of(targets)}, but "
                f"the model gave {shape_of(logits)}. Change the model or the data, or give a task of your own."
            )
        return logits

    def _call(self, model: Any, batch: Any) -> _Call:
        raise NotImplementedError

    def _generate(self, model: Any, batch: Any, settings: dict[str, Any]) -> dict[str, list[list[int]]]:
        raise NotImplementedError


@settable
@dataclass(frozen=True)
class CausalLM(_NextToken):
    """Predicts each token from those before it.

    A batch is token ids, (ids, targets), or a dict with `input_ids` and perhaps `attention_mask` and `target`.
    """

    option: ClassVar[str] = "causal_lm"
    graph_safe: ClassVar[bool] = True

    def _call(self, model: Any, batch: Any) -> _Call:
        inputs, labels = self._right_padded(batch)
        ids = inputs["input_ids"]
        targets = _shifted(_masked(ids, inputs) if labels is None else labels)
        if labels is not None and not isinstance(batch, Mapping):
            # Pairs come both ways: data=text has the next tokens as its targets, and others repeat their input.
            repeats = _agree(labels, ids) & ~_agree(labels[:, :-1], ids[:, 1:])
            targets = targets.where(repeats[:, None], labels)
        if _takes(model, "input_ids"):
            return _Call((), inputs | _no_cache(model), targets)
        del inputs["input_ids"]
        if not _takes(model, "attention_mask"):  # no token attends to the padding behind it
            inputs.pop("attention_mask", None)
        return _Call((ids,), inputs, targets)

    def _generate(self, model: Any, batch: Any, settings: dict[str, Any]) -> dict[str, list[list[int]]]:
        """The prompt is all before the last run of labels, such as a chat's last answer, or else the whole sample."""
        inputs, labels = self._right_padded(batch)
        ids = inputs["input_ids"]
        positions = torch.arange(ids.size(1), device=ids.device)
        lengths = ((_masked(ids, inputs) != IGNORED) * (positions + 1)).amax(1)
        columns = {}
        if labels is not None and isinstance(batch, Mapping):
            counted = labels != IGNORED
            starts = ((counted & ~F.pad(counted, (1, -1))) * positions).amax(1)
            lengths = starts.where(starts > 0, lengths)
            columns["target"] = masked_rows(labels, counted & (positions >= lengths[:, None]))
        prompts = masked_rows(ids, positions < lengths[:, None])
        return {"prompt": prompts, "prediction": continuations(model, inputs, lengths, settings)} | columns

    def _right_padded(self, batch: Any) -> tuple[dict[str, Any], Tensor | None]:
        inputs, labels = unpack(batch, self.target)
        inputs = dict(inputs) if isinstance(inputs, Mapping) else {"input_ids": inputs}
        ids = inputs.get("input_ids")
        fits = isinstance(ids, Tensor) and ids.dim() == 2 and not ids.is_floating_point()
        if not fits or (labels is not None and labels.shape != inputs["input_ids"].shape):
            raise RunError(
                f"task=causal_lm needs token ids [batch, tokens], alone or as input_ids in a dict, and labels of that "
                f"shape if any, but got ids {shape_of(ids)} and labels {shape_of(labels)}. Change the data or the task."
            )
        inputs = _padding_last(inputs | {self.target: labels})
        labels = inputs.pop(self.target)
        return inputs, None if labels is None else _masked(labels, inputs)


@settable
@dataclass(frozen=True)
class Seq2Seq(_NextToken):
    """Predicts the target's tokens from a source, with teacher forcing. Batches are as for `Classification`."""

    option: ClassVar[str] = "seq2seq"
    graph_safe: ClassVar[bool] = True

    def _call(self, model: Any, batch: Any) -> _Call:
        source, labels = labelled(batch, self.target, self.option)
        if labels.dim() != 2 or labels.is_floating_point():
            raise RunError(f"task=seq2seq needs token ids [batch, tokens] as targets, but got {shape_of(labels)}.")
        args, kwargs = ((), _padding_last(source)) if isinstance(source, Mapping) else ((source,), {})
        kwargs |= _no_cache(model)
        if "decoder_input_ids" in kwargs:
            return _Call(args, kwargs, labels)
        labels = rolled({"labels": labels}, labels.shape, _first(labels != IGNORED))["labels"]
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            decoder_ids = model.prepare_decoder_input_ids_from_labels(labels=labels)
        elif "labels" in _parameters(model) or hasattr(model, "generation_config"):  # it shifts them itself
            return _Call(args, kwargs | {"labels": labels}, labels)
        else:  # the target opens with its start token
            decoder_ids, labels = labels[:, :-1].clamp(min=0), labels[:, 1:]
        if args and "decoder_input_ids" not in _parameters(model) and not hasattr(model, "generation_config"):
            return _Call((*args, decoder_ids), kwargs, labels)
        return _Call(args, kwargs | {"decoder_input_ids": decoder_ids}, labels)

    def _generate(self, model: Any, batch: Any, settings: dict[str, Any]) -> dict[str, list[list[int]]]:
        source, labels = unpack(batch, self.target)
        inputs = _padding_last(source) if isinstance(source, Mapping) else {model.main_input_name: source}
        inputs = {key: value for key, value in inputs.items() if not key.startswith("decoder_")}  # they hold the answer
        columns = {"prediction": generated(model, inputs, settings, skip=_start_tokens(model))}
        return columns | ({} if labels is None else {"target": masked_rows(labels, labels != IGNORED)})


def _start_tokens(model: Any) -> int:
    """How many tokens `generate` puts before the answer. Whisper's takes them off itself."""
    return int(model.config.model_type != "whisper")


def _parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def _takes(model: Any, keyword: str) -> bool:
    """Whether `forward` names this argument, or passes all on, as a wrapper does."""
    parameters = _parameters(model)
    return keyword in parameters or all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values())


def _no_cache(model: Any) -> dict[str, Any]:
    """A cache of keys and values only costs memory where nothing is generated."""
    caches = hasattr(model, "generation_config") and getattr(model.config.get_text_config(), "use_cache", False)
    return {"use_cache": False} if caches else {}


def _first(mask: Tensor) -> Tensor:
    return mask.bool().byte().argmax(1)


def _padding_mask(inputs: Mapping[str, Any]) -> Tensor | None:
    mask, ids = inputs.get("attention_mask"), inputs.get("input_ids")
    return mask if isinstance(mask, Tensor) and isinstance(ids, Tensor) and mask.shape == ids.shape else None


def _padding_last(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Left padding moves behind the tokens, whose positions would otherwise depend on the other samples' lengths."""
    mask = _padding_mask(inputs)
    return dict(inputs) if mask is None else rolled(inputs, mask.shape, _first(mask))


def _masked(labels: Tensor, inputs: Mapping[str, Any]) -> Tensor:
    mask = _padding_mask(inputs)
    return labels.long() if mask is None else labels.long().masked_fill(mask == 0, IGNORED)


def _shifted(labels: Tensor) -> Tensor:
    """Each position's next label. Shifting the logits instead would copy them."""
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED)


def _agree(labels: Tensor, ids: Tensor) -> Tensor:
    return ((labels == ids) | (labels == IGNORED)).all(1)


def _router_losses(model: Any, output: Any) -> list[Tensor]:
    """The weighted terms that a mixture of experts from transformers would add to its own loss."""
    terms = []
    for key, value in output.items() if isinstance(output, Mapping) else ():
        setting = next((name for suffix, name in _ROUTER_WEIGHTS.items() if key.endswith(suffix)), None)
        if setting is None or not isinstance(value, Tensor):
            continue
        if (weight := getattr(model, setting, getattr(getattr(model, "config", None), setting, None))) is None:
            raise RunError(
                f"The model returns {key}, but has no {setting} by which to weight it in the loss. Give it that "
                "attribute (0 leaves the term out), or give a task of your own."
            )
        terms.append(weight * value.mean())  # the wrapper gathers one from each replica
    return terms


def labels_are_shifted(task: Any, batch: Any) -> bool:
    """Whether `CausalLM` would shift labels that are the next tokens already."""
    if not isinstance(task, CausalLM) or not isinstance(batch, Mapping):
        return False
    inputs, labels = task._right_padded(batch)
    if labels is None:
        return False
    ids = _masked(inputs["input_ids"], inputs)
    compared = (labels != IGNORED) & ((following := _shifted(ids)) != IGNORED)
    return bool((labels != ids)[compared].sum() >= 4 and (labels == following)[compared].all())
