"""Tasks with a target for each of the model's outputs: regression and multi-label classification."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from balanced.replication.sync_batchnorm.moments import wide_dtype
from balanced.training.task_parts import IGNORED, call, labelled, logits_of, shape_of, unpack
from balanced.utils.errors import RunError, one_of

_LOSSES: dict[str, Callable[..., Tensor]] = {"mse": F.mse_loss, "mae": F.l1_loss, "huber": F.huber_loss}
_TABLE_LABELS = {"regression": "number", "multilabel": "list"}


def _scores(model: nn.Module, inputs: Any, targets: Tensor | None, task: str) -> Tensor:
    """The output in at least fp32. It gets the targets' shape, as [N, 1] and [N] would broadcast to [N, N]."""
    scores = logits_of(call(model, inputs))
    if isinstance(scores, Tensor):
        scores = scores.to(wide_dtype(scores))
        if targets is None:
            return scores
        if targets.shape in (scores.shape, (*scores.shape, 1)) or scores.shape == (*targets.shape, 1):
            return scores.reshape(targets.shape)
        if not scores.dim() and targets.numel() == 1:  # the model's squeeze() took the axis of a share of one row
            return scores.reshape(targets.shape)
    raise RunError(
        f"task={task} needs an output with the shape of the targets, but got targets {shape_of(targets)} and output "
        f"{shape_of(scores)}. Change the model or the data; data=table needs data.label_type={_TABLE_LABELS[task]}."
    )


def _without_unit_axis(values: Tensor) -> Tensor:
    return values.squeeze(1) if values.dim() == 2 else values


@dataclass(eq=False)
class Regression:
    """The error of each number that the model returns. Batches are as for `Classification`."""

    loss: str = "mse"
    target: str = "labels"
    graph_safe: ClassVar[bool] = True

    def __post_init__(self) -> None:
        one_of("task.loss", self.loss, tuple(_LOSSES))

    def __call__(self, model: nn.Module, batch: Any) -> tuple[Tensor, int, dict[str, Tensor]]:
        outputs, targets = self._pair(model, batch)
        errors = outputs.detach() - targets
        metrics = {"mae": errors.abs().sum(), "mse": errors.square().sum()}
        return _LOSSES[self.loss](outputs, targets, reduction="sum"), targets.numel(), metrics

    def derived_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """The root of the whole set's mean squared error."""
        return {"rmse": math.sqrt(means["mse"])} if "mse" in means else {}

    def metric_inputs(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Outputs and targets, as [N] where a sample has one number."""
        outputs, targets = self._pair(model, batch)
        return _without_unit_axis(outputs), _without_unit_axis(targets)

    def predict(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Each sample's `prediction`, and its `target` if it has one."""
        inputs, targets = unpack(batch, self.target)
        columns = {"prediction": _without_unit_axis(_scores(model, inputs, targets, "regression"))}
        return columns | ({} if targets is None else {"target": _without_unit_axis(targets)})

    def _pair(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        inputs, targets = labelled(batch, self.target, "regression")
        outputs = _scores(model, inputs, targets, "regression")
        return outputs, targets.to(outputs.dtype)


@dataclass(eq=False)
class Multilabel:
    """Binary cross-entropy on each logit. A target is 1, 0, a probability, or -100 where the label is unknown."""

    threshold: float = 0.5
    target: str = "labels"
    graph_safe: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, float) or not 0 < self.threshold < 1:
            raise ValueError(f"task.threshold={self.threshold!r} must be a probability between 0 and 1")

    def __call__(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor, dict[str, Any]]:
        logits, targets = self._pair(model, batch)
        counted = targets != IGNORED
        losses = F.binary_cross_entropy_with_logits(logits, targets * counted, reduction="none")
        found, true = (logits.sigmoid() > self.threshold) & counted, targets > 0.5
        metrics = {
            "accuracy": ((found == true) & counted).sum(),
            "micro_f1": (2 * (found & true).sum(), found.sum() + true.sum()),
        }
        return losses.where(counted, 0).sum(), counted.sum(), metrics

    def metric_inputs(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Probabilities, and targets of 1, 0 or -100, both [N, labels]."""
        logits, targets = self._pair(model, batch)
        return logits.sigmoid(), (targets > 0.5).long().masked_fill(targets == IGNORED, IGNORED)

    def predict(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Each sample's `prediction` of 1 or 0 for each label, its `target` if it has one, and `probabilities`."""
        inputs, targets = unpack(batch, self.target)
        probabilities = _scores(model, inputs, targets, "multilabel").sigmoid()
        columns = {"prediction": (probabilities > self.threshold).long()}
        return columns | ({} if targets is None else {"target": targets}) | {"probabilities": probabilities}

    def _pair(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        inputs, targets = labelled(batch, self.target, "multilabel")
        logits = _scores(model, inputs, targets, "multilabel")
        return logits, targets.to(logits.dtype)
