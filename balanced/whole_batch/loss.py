"""`WholeBatchLoss`: a loss function in two parts, for a loss that couples samples."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from balanced.core.metrics import LossFn
from balanced.utils import pytree
from balanced.utils.errors import SettingError


class WholeBatchLoss:
    """A loss that couples samples, such as a contrastive one. It gets one device's gradient under any split.

    With several micro-batches `forward` runs twice on each, first without gradients, as in GradCache.

    Args:
        forward: `forward(model, shard)` runs on each device and micro-batch. It returns the features: a tensor, or
            tuples and dicts of tensors, each with the shard's rows on axis 0.
        loss: `loss(model, features)` runs once, on device 0, with the rows of the whole batch in order. It returns
            what any loss function does: the summed loss, its count, and optionally metrics.
    """

    def __init__(self, forward: Callable[..., Any], loss: LossFn) -> None:
        for name, function, given in ("forward", forward, "shard"), ("loss", loss, "features"):
            if not callable(function):
                raise SettingError(
                    f"WholeBatchLoss got {name}={function!r}, but needs a function {name}(model, {given}). In a "
                    "config, give it as {_target_: mine.function, _partial_: true}."
                )
        self.forward, self.loss = forward, loss

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Both parts on one device, as a plain loop would call them."""
        return self.loss(model, self.forward(model, *args, **kwargs))


class KeepingOutputs(WholeBatchLoss):
    """A `WholeBatchLoss` whose sums in evaluation come with `outputs(model, shard)` of each shard."""

    def __init__(self, task: WholeBatchLoss, outputs: Callable[[nn.Module, Any], Any]) -> None:
        super().__init__(task.forward, task.loss)
        self.outputs = outputs


def on_each_shard(task: LossFn) -> Callable[..., Any]:
    """The part of `task` that runs on each shard: a `WholeBatchLoss`'s `forward`, or all of it."""
    return task.forward if isinstance(task, WholeBatchLoss) else task


def around_forward(task: LossFn, wrap: Callable[[Any], Any]) -> LossFn:
    """`task`, with `wrap` around the part that runs `on_each_shard`."""
    wrapped: LossFn = WholeBatchLoss(wrap(task.forward), task.loss) if isinstance(task, WholeBatchLoss) else wrap(task)
    return wrapped


def compile_forward(task: LossFn, compiler: Callable[[Any], Any]) -> LossFn:
    """`task`, with the part that runs on each shard compiled.

    Both passes of a `WholeBatchLoss` run the code that was compiled for gradients: other code draws other masks.
    """
    if not isinstance(task, WholeBatchLoss):
        return around_forward(task, compiler)
    fast = compiler(task.forward)

    def forward(model: nn.Module, shard: Any) -> Any:
        if torch.is_grad_enabled() or not any(module.training for module in model.modules()):
            return fast(model, shard)
        with torch.enable_grad():
            return pytree.map_tensors(Tensor.detach, fast(model, shard))

    return WholeBatchLoss(forward, task.loss)
