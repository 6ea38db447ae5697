"""Chunked cross-entropy: a wide last layer and its loss, some rows at a time, so that no device holds all logits.

That needs the loss inside the replica: DataParallel's flow gathers the outputs before any loss sees them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from balanced.replication.sync_batchnorm.functional import wide_dtype
from balanced.utils import torch_internals
from balanced.utils.errors import RunError

# A count and not a size, so that memory stays a straight line in the rows, as the planner expects. More cost time.
_SLICES = 2
_WIDE = 8  # outputs per input. Below that, they weigh too little to repay more launches


def wide_head(model: nn.Module) -> nn.Linear | None:
    """`model.head` if its loss may be chunked: the model's own class has `forward` and `before_head`, and no hook."""
    if torch.compiler.is_compiling() or not {"forward", "before_head"} <= vars(type(model)).keys():
        return None
    if type(head := getattr(model, "head", None)) is not nn.Linear:
        return None
    kind = head.weight.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else head.weight.dtype
    if dtype == torch.float16:  # the gradient would underflow before the loss scale reached it
        return None
    wide = head.out_features >= _WIDE * head.in_features
    return (
        head if wide and not (torch_internals.is_intercepted(model) or torch_internals.is_intercepted(head)) else None
    )


def _score(logits: Tensor, targets: Tensor, smoothing: float, wanted: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Columns of each row's negated loss and best class, and if `wanted`, the gradient of `logits`."""
    precise = logits.dtype if logits.is_cuda else wide_dtype(logits)  # only CUDA's kernel works in fp32 by itself
    best, logs = logits.argmax(1, keepdim=True), logits.log_softmax(1, dtype=precise)
    likelihood = picked = logs.gather(1, targets)
    if smoothing:
        likelihood = (1 - smoothing) * picked + smoothing * logs.mean(1, keepdim=True)
    if wanted:
        own = picked.expm1()  # bf16 would round a probability near one before the one is taken off
        logs.exp_().scatter_(1, targets, own + smoothing if smoothing else own)
        if smoothing:
            logs.sub_(smoothing / logs.size(1))
    return likelihood, best, logs.to(logits.dtype)


class _Sliced(torch.autograd.Function):
    """The chunked loss. It takes the gradients in its forward pass, which spares computing the logits again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, counted: Tensor, *options: Any
    ) -> tuple[Tensor, Tensor]:
        smoothing, wanted = options
        wants_x, wants_weight, wants_bias = (wanted and needed for needed in ctx.needs_input_grad[:3])
        x = x * counted  # so that the other rows add nothing to the weight's gradient
        grad_weight = torch.zeros_like(weight) if wants_weight else None
        grad_bias = weight.new_zeros(len(weight)) if wants_bias else None
        scores, grads_x = [], []
        for rows, own, mask in zip(*(each.chunk(_SLICES) for each in (x, targets * counted, counted)), strict=True):
            *score, grad = _score(F.linear(rows, weight, bias), own, smoothing, wanted)
            scores.append(score)
            if wants_x:
                grads_x.append(grad @ weight)
            if grad_weight is not None:
                grad_weight.addmm_(grad.T, rows)
            if grad_bias is not None:
                grad_bias.addmv_(grad.T, mask.squeeze(1).to(grad.dtype))
            del grad
        ctx.grads = torch.cat(grads_x) * counted if wants_x else None, grad_weight, grad_bias
        likelihood, best = (torch.cat(column) for column in zip(*scores, strict=True))
        ctx.mark_non_differentiable(best)
        return -likelihood.where(counted, 0).sum(dtype=wide_dtype(x)), best

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # handed over, as a copy of a wide weight's would be large
        if grads is None or torch.is_grad_enabled():
            raise RunError("A sliced loss allows neither retain_graph nor create_graph: use +task.sliced=false.")
        return *(None if each is None else each.mul_(grad) for each in grads), None, None, None, None


def sliced_loss(
    head: nn.Linear, x: Tensor, targets: Tensor, counted: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of `head(x)` over the `counted` rows, and each row's best class."""
    weight: Tensor
    bias: Tensor | None
    weight, bias, kind = head.weight, head.bias, x.device.type
    if torch.is_autocast_enabled(kind) and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    with torch.autocast(kind, enabled=False):
        loss, best = _Sliced.apply(
            x, weight, bias, targets[:, None], counted[:, None], smoothing, torch.is_grad_enabled()
        )
    return loss, best.squeeze(1)
