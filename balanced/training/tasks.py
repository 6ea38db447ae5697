"""The default task. A task is any callable that `BalancedStep` would take as its loss function."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from balanced.memory.chunked_loss import sliced_loss, wide_head
from balanced.replication.sync_batchnorm.functional import wide_dtype
from balanced.utils.errors import RunError

IGNORED = -100


@dataclass(frozen=True)
class Classification:
    """Cross-entropy over the last axis, for a label per sample or per token.

    A batch is (input, target), where a dict input becomes keyword arguments, or a dict that holds `target`.
    """

    label_smoothing: float = 0.0
    target: str = "labels"
    sliced: bool = field(default=True, kw_only=True)
    graph_safe: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.label_smoothing, int | float) or not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"task.label_smoothing={self.label_smoothing!r} must be a number from 0 to 1")
        if not isinstance(self.sliced, bool):
            raise ValueError(f"task.sliced={self.sliced!r} must be true or false")

    def __call__(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        inputs, targets = self._unpack(batch)
        head = wide_head(model) if self.sliced else None
        run: Any = model if head is None else model.before_head
        output = run(**inputs) if isinstance(inputs, Mapping) else run(inputs)
        rows = output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)
        if not isinstance(rows, Tensor) or rows.shape[:-1] != targets.shape or targets.is_floating_point():
            got = list(rows.shape) if isinstance(rows, Tensor) else f"a {type(rows).__name__}"
            got = got if head is None else f"{got} before the head"
            raise RunError(
                f"task=classification needs whole-number targets and an output with their shape plus an axis of "
                f"classes, but got targets {list(targets.shape)} ({targets.dtype}) and output {got}. "
                "Change the model or the data, or give a task of your own."
            )
        rows, targets = rows.reshape(-1, rows.size(-1)), targets.reshape(-1).long()
        counted = targets != IGNORED
        if head is None:
            loss, best = self._loss(rows, targets), rows.argmax(1)
        else:
            loss, best = sliced_loss(head, rows, targets, counted, self.label_smoothing)
        return loss, counted.sum(), {"accuracy": (best == targets).sum()}

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        # CUDA's autocast takes this softmax in half precision too, but then copies all of it to fp32 to pick from it.
        # Only smoothing needs that, for its sum over the classes.
        with torch.autocast("cuda", enabled=False) if logits.is_cuda and not self.label_smoothing else nullcontext():
            losses = F.cross_entropy(
                logits, targets, ignore_index=IGNORED, reduction="none", label_smoothing=self.label_smoothing
            )
        return losses.sum(dtype=wide_dtype(losses))

    def _unpack(self, batch: Any) -> tuple[Any, Tensor]:
        if isinstance(batch, Mapping) and self.target in batch:
            return {key: value for key, value in batch.items() if key != self.target}, batch[self.target]
        if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], Tensor):
            return batch[0], batch[1]
        raise RunError(
            f"task=classification needs samples of (input, target), or dicts with the key task.target={self.target!r}. "
            "Change the data, or give a task of your own."
        )


def labels_are_inputs(task: Any, batch: Any) -> bool:
    """Whether the default task would score each token against itself. Padding aside, masked-LM labels differ."""
    if type(task).__call__ is not Classification.__call__:
        return False
    tokens, labels = task._unpack(batch)
    if isinstance(tokens, Mapping):  # an encoder-decoder may well be asked to copy
        tokens = None if "decoder_input_ids" in tokens else tokens.get("input_ids", next(iter(tokens.values()), None))
    if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.shape != labels.shape or tokens.dim() < 2:
        return False
    counted = labels != IGNORED
    varied = ((labels[:, :-1] != tokens[:, 1:]) & counted[:, :-1]).sum() >= 4  # or shifted labels would look the same
    return bool(varied and (labels == tokens)[counted].all())
