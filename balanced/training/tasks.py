"""The default task. A task is any callable that `BalancedStep` would take as its loss function."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from balanced.memory.chunked_loss.heads import ChunkedLoss
from balanced.replication.sync_batchnorm.moments import wide_dtype
from balanced.training.task_parts import (
    IGNORED,
    call,
    check_cross_entropy,
    counted_probabilities,
    cross_entropy,
    labelled,
    logits_of,
    settable,
    shape_of,
    unpack,
    without_padding,
)
from balanced.utils.errors import RunError


@settable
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
        check_cross_entropy(self.label_smoothing, self.sliced)

    def __call__(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        result: tuple[Tensor, Tensor, dict[str, Tensor]] = ChunkedLoss(self._score, self.sliced)(model, batch)
        return result

    def _score(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        inputs, targets = self._unpack(batch)
        logits = logits_of(call(model, inputs))
        _check_shapes(logits, targets)
        logits, targets = logits.reshape(-1, logits.size(-1)), targets.reshape(-1).long()
        loss = self._loss(logits, targets)
        return loss, (targets != IGNORED).sum(), {"accuracy": (logits.argmax(1) == targets).sum()}

    def metric_inputs(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Probabilities [N, classes] and targets [N], with a row for each target that is not ignored."""
        inputs, targets = self._unpack(batch)
        logits = logits_of(call(model, inputs))
        _check_shapes(logits, targets)
        return counted_probabilities(logits, targets)

    def predict(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Each sample's `prediction`, its `target` if it has one and, for a label per sample, `probabilities`."""
        inputs, targets = unpack(batch, self.target)
        logits = logits_of(call(model, inputs))
        columns = {"prediction": logits.argmax(-1)} | ({} if targets is None else {"target": targets})
        if logits.dim() == 2:
            return columns | {"probabilities": logits.softmax(1, dtype=wide_dtype(logits))}
        return without_padding(columns, inputs)

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(logits, targets, self.label_smoothing)

    def _unpack(self, batch: Any) -> tuple[Any, Tensor]:
        return labelled(batch, self.target, "classification")


def _check_shapes(rows: Any, targets: Tensor) -> None:
    if not isinstance(rows, Tensor) or rows.shape[:-1] != targets.shape or targets.is_floating_point():
        raise RunError(
            f"task=classification needs whole-number targets and an output with their shape plus an axis of "
            f"classes, but got targets {list(targets.shape)} ({targets.dtype}) and output {shape_of(rows)}. "
            "Change the model or the data, or give a task of your own."
        )


def labels_are_inputs(task: Any, batch: Any) -> bool:
    """Whether the default task would score each token against itself. Padding aside, masked-LM labels differ."""
    if type(task).__call__ is not Classification.__call__ or type(task)._score is not Classification._score:
        return False
    tokens, labels = task._unpack(batch)
    if isinstance(tokens, Mapping):  # an encoder-decoder may well be asked to copy
        tokens = None if "decoder_input_ids" in tokens else tokens.get("input_ids", next(iter(tokens.values()), None))
    if not isinstance(tokens, Tensor) or tokens.is_floating_point() or tokens.shape != labels.shape or tokens.dim() < 2:
        return False
    counted = labels != IGNORED
    varied = ((labels[:, :-1] != tokens[:, 1:]) & counted[:, :-1]).sum() >= 4  # or shifted labels would look the same
    return bool(varied and (labels == tokens)[counted].all())
