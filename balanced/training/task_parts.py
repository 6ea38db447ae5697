"""What the built-in tasks share: reading a batch, calling the model, and cross-entropy."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from balanced.memory.chunked_loss.stand_in import StandIn
from balanced.replication.sync_batchnorm.moments import wide_dtype
from balanced.strategies.dp import Recast
from balanced.utils.errors import RunError

IGNORED = -100
_Class = TypeVar("_Class", bound=type)


def settable(task: _Class) -> _Class:
    """Let callbacks set a frozen dataclass's attributes. It stays one, as only those may have frozen subclasses."""
    for guard in "__setattr__", "__delattr__":
        delattr(task, guard)
    return task


def unpack(batch: Any, key: str) -> tuple[Any, Tensor | None]:
    """A batch's input and its target, which is None for unlabelled samples."""
    if isinstance(batch, Mapping):
        return {name: value for name, value in batch.items() if name != key}, batch.get(key)
    if isinstance(batch, tuple | list) and len(batch) == 2 and isinstance(batch[1], Tensor):
        return batch[0], batch[1]
    return batch[0] if isinstance(batch, tuple | list) and len(batch) == 1 else batch, None


def labelled(batch: Any, key: str, task: str) -> tuple[Any, Tensor]:
    """`unpack` for a batch that must have a target."""
    inputs, targets = unpack(batch, key)
    if targets is None:
        raise RunError(
            f"task={task} needs samples of (input, target), or dicts with the key task.target={key!r}. "
            "Change the data, or give a task of your own."
        )
    return inputs, targets


def call(model: Any, inputs: Any) -> Any:
    """The model's output. A dict becomes keyword arguments."""
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


def bare(model: Any) -> Any:
    """The user's model, without the wrapper in which `dp` and `balanced_gather` give it to a task."""
    while isinstance(model, nn.DataParallel | Recast):
        model = model.module
    return model


def logits_of(output: Any) -> Any:
    """An output's `logits`, or the output itself."""
    return output["logits"] if isinstance(output, Mapping) else getattr(output, "logits", output)


def shape_of(value: Any) -> str:
    """A tensor's shape or another value's type, for a message."""
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def without_padding(columns: dict[str, Tensor], inputs: Any) -> dict[str, Any]:
    """Per-token columns less the tokens that `attention_mask` hides, whose number depends on the other samples."""
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if not isinstance(mask, Tensor) or any(column.shape[:2] != mask.shape for column in columns.values()):
        return columns
    return {name: masked_rows(column, mask.bool()) for name, column in columns.items()}


def masked_rows(values: Tensor, mask: Tensor) -> list[list[Any]]:
    """Each row's values where `mask` is true."""
    return [row[kept].tolist() for row, kept in zip(values.cpu(), mask.cpu(), strict=True)]


def check_cross_entropy(label_smoothing: Any, sliced: Any) -> None:
    """Refuse bad settings of a task whose loss is cross-entropy."""
    if not isinstance(label_smoothing, int | float) or not 0 <= label_smoothing <= 1:
        raise ValueError(f"task.label_smoothing={label_smoothing!r} must be a number from 0 to 1")
    if not isinstance(sliced, bool):
        raise ValueError(f"task.sliced={sliced!r} must be true or false")


def cross_entropy(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """The loss of logits [N, classes], summed in at least fp32."""
    if not torch.compiler.is_compiling() and isinstance(logits, StandIn):  # a sum spares the chunks a second pass
        wide = logits.to(wide_dtype(logits))
        return F.cross_entropy(wide, targets, ignore_index=IGNORED, reduction="sum", label_smoothing=smoothing)
    # CUDA's autocast takes this softmax in half precision too, but then copies all of it to fp32 to pick from it.
    # Only smoothing needs that, for its sum over the classes.
    with torch.autocast("cuda", enabled=False) if logits.is_cuda and not smoothing else nullcontext():
        losses = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="none", label_smoothing=smoothing)
    return losses.sum(dtype=wide_dtype(losses))


def counted_probabilities(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities [N, classes] in at least fp32, and targets [N], without the ignored ones."""
    counted = targets != IGNORED
    return logits[counted].softmax(1, dtype=wide_dtype(logits)), targets[counted].long()
