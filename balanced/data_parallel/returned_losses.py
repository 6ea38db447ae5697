"""Losses of other libraries' models that no weighting of the replicas' values turns into the whole batch's.

Before training all samples have about the same loss, so these hardly show in its value, though they do in the gradient.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from balanced.utils.errors import ReplicaWarning

_IGNORED = -100
_DETECTORS = "FCOS", "SSD"  # torchvision's others give each image the same weight
_MATCHES = (
    "{} couples samples: it divides its losses by the matched boxes of all the images that it is given, so training "
    "will differ from one device. To weight images alike under any split, call it on one at a time, or use RetinaNet."
)
_LOAD_BALANCING = (
    "The model's aux_loss, which is part of its loss, couples samples: it balances the experts over each device's "
    "share alone, so training will differ from one device. Leave it out, or compute it from the gathered router_logits."
)
_LABELS = (
    "The model's loss is a mean over each share's labels, and some shares have more ignored labels per row than "
    "others, so the mean of those losses is not the batch's. Use net.loss with a summed loss and the count of targets."
)


def _is_detector(module: nn.Module) -> bool:
    return any(k.__name__ in _DETECTORS and k.__module__.startswith("torchvision.") for k in type(module).__mro__)


def _losses(output: Any) -> dict[str, Tensor]:
    entries = output.items() if isinstance(output, Mapping) else ()
    return {key: x for key, x in entries if isinstance(x, Tensor) and not x.dim() and x.requires_grad}


def may_couple(module: nn.Module) -> bool:
    """Whether `coupling_losses` may find any in its output."""
    return _is_detector(module) or hasattr(module, "router_aux_loss_coef")


def coupling_losses(module: nn.Module, output: Any) -> list[tuple[Tensor, str]]:
    """The losses in `module`'s output that are no sums over samples, each with a message for whoever trains on it."""
    losses = _losses(output)
    if losses and _is_detector(module):
        return [(loss, _MATCHES.format(type(module).__name__)) for loss in losses.values()]
    return [(losses["aux_loss"], _LOAD_BALANCING)] if "aux_loss" in losses and "router_logits" in output else []


class ReturnedLosses:
    """Warns once of each such loss, in the backward pass: a loss that nobody trains on does no harm."""

    def __init__(self) -> None:
        self._named: set[str] = set()

    def watch(self, module: nn.Module, kwargs: Mapping[str, Any], shares: list[int], output: Any) -> None:
        """Hook the losses in `output`, which one replica of `module` returned for these keyword arguments."""
        if len(shares) < 2 or not (losses := _losses(output)):
            return
        for loss, message in coupling_losses(module, output):
            self._name_on_use(loss, message)
        # A CTC loss is a mean over the rows, however long their labels are.
        over_labels = type(output).__module__.startswith("transformers.") and "CTC" not in type(module).__name__
        if over_labels and "loss" in losses and _LABELS not in self._named and _targets_per_row_differ(kwargs, shares):
            self._name_on_use(losses["loss"], _LABELS)

    def _name_on_use(self, loss: Tensor, message: str) -> None:
        def warn(gradient: Tensor | None) -> None:
            if message not in self._named and gradient is not None and gradient.any():
                self._named.add(message)
                warnings.warn(message, ReplicaWarning, stacklevel=1)

        loss.register_hook(warn)


def _targets_per_row_differ(kwargs: Mapping[str, Any], shares: Sequence[int]) -> bool:
    labels = kwargs.get("labels")
    if not isinstance(labels, Tensor) or labels.shape[:1] != (sum(shares),) or "num_items_in_batch" in kwargs:
        return False
    counts = (labels != _IGNORED).reshape(len(labels), -1).sum(1).cpu()
    return len({int(part.sum()) / len(part) for part in counts.split(list(shares))}) > 1
