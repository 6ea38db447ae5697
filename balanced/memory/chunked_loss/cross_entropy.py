"""`F.cross_entropy` and `argmax` of logits that are only a recipe."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from balanced.core.metrics import divisor
from balanced.memory.chunked_loss.chunks import Criterion, score
from balanced.memory.chunked_loss.recipe import Operation, Recipe, Sources, apply, is_ordinary, linear
from balanced.memory.chunked_loss.tied import accumulated_early
from balanced.replication.sync_batchnorm.moments import wide_dtype


class Since(Protocol):
    """What has happened to the logits and their layer between a loss and its backward pass."""

    tied: bool  # whether the layer's weight is an embedding's too

    def watched(self, path: Sequence[Operation], sources: Sources) -> tuple[Tensor, Sources] | None: ...

    def as_at_loss(self, sources: Sources) -> Sources: ...


def aliases(sources: Sources) -> list[Any]:
    """Views that only what is made from them depends on. A tied weight also reaches the loss through the input."""
    return [each if each is None else each.view_as(each) for each in sources]


def gradients(output: Tensor, sources: Sources, wanted: Sequence[bool], grad: Tensor) -> list[Tensor | None]:
    """In a backward pass: the `wanted` gradients of `sources`, from the `grad` of an `output` that they gave."""
    inputs = [each for each, wants in zip(sources, wanted, strict=True) if wants]
    found = iter(torch.autograd.grad(output, inputs, grad, retain_graph=True, create_graph=torch.is_grad_enabled()))
    return [next(found) if wants else None for wants in wanted]


class _Loss(NamedTuple):
    """What `_CrossEntropy` needs besides tensors. It holds no activation, as it lives as long as the loss."""

    criterion: Criterion
    operations: Sequence[Operation]
    axis: int
    summed: bool
    since: Since


class _CrossEntropy(torch.autograd.Function):
    """The loss of each row or their sum, and each row's likeliest class.

    A sum's gradients are known up to a factor, so the forward pass takes them and no logits are computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any, loss: _Loss, early: bool, targets: Tensor, counted: Tensor, rows: Tensor, *sources: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.loss, ctx.wanted = loss, (ctx.needs_input_grad[4], *ctx.needs_input_grad[6:])
        wanted = [early and wants for wants in ctx.wanted]
        losses, best, grads = score(rows, sources, targets[:, None], counted[:, None], loss.criterion, wanted)
        ctx.grads = grads if early else None
        ctx.save_for_backward(targets, counted, rows, *sources)
        ctx.mark_non_differentiable(best)
        losses = losses.where(counted, 0)
        return losses.sum() if loss.summed else losses, best

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        grads, ctx.grads, loss = ctx.grads, None, ctx.loss  # handed over, as a copy of the weight's would be large
        targets, counted, rows, *sources = ctx.saved_tensors
        with torch.autocast(rows.device.type, enabled=False):
            whole = loss.since.watched(loss.operations, sources)
            if whole is None and torch.is_grad_enabled():  # create_graph
                with torch.enable_grad():
                    whole = apply(loss.operations, linear(own := aliases(sources)), own), own
            if whole is not None:
                with torch.enable_grad():
                    value = _of_whole(whole[0], targets.where(counted, -1), loss)
                return None, None, None, None, None, *gradients(value, whole[1], ctx.needs_input_grad[5:], grad)
            if not (early := grads is not None):
                scale, grad = (counted * grad)[:, None], grad.new_ones(())
                grads = score(
                    rows, loss.since.as_at_loss(sources), targets[:, None], scale, loss.criterion, ctx.wanted
                ).grads
            factor = grad[None]  # with an axis it is not rounded to the gradient's dtype
            if loss.since.tied and grads[1] is not None and accumulated_early(sources[1], grads[1], factor):
                grads[1] = None
            for i, like in enumerate((rows, *sources[1:]) if early else ()):
                if grads[i] is not None:
                    grads[i] = grads[i].to(like.dtype).mul_(factor if like.dim() else grad)
        return None, None, None, None, grads[0], None, *grads[1:]


def _of_whole(logits: Tensor, targets: Tensor, loss: _Loss) -> Tensor:
    logits = logits.movedim(loss.axis, -1).flatten(0, -2).to(wide_dtype(logits))
    weights, reduction = loss.criterion.class_weights, "sum" if loss.summed else "none"
    weights = None if weights is None else weights.to(logits.dtype)
    return F.cross_entropy(logits, targets, weights, None, -1, None, reduction, loss.criterion.smoothing)


def _criterion(recipe: Recipe, smoothing: float = 0.0, class_weights: Tensor | None = None) -> Criterion:
    """bf16 logits that were cast to fp32 need no such copy: the softmax works in fp32 by itself."""
    dtype = torch.float64 if recipe.dtype == torch.float64 else recipe.rows.dtype
    return Criterion(recipe.steps, dtype, smoothing, class_weights)


def cross_entropy(
    recipe: Recipe,
    since: Since,
    early: bool,
    target: Any,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **deprecated: Any,
) -> Tensor | None:
    """As `F.cross_entropy`. None for probabilities as targets, and for any arguments that torch may refuse.

    With `early`, the forward pass may take the gradients, and hold them until the backward pass.
    """
    device, shape = recipe.rows.device, recipe.shape
    widens = torch.is_autocast_enabled(device.type) and recipe.dtype != torch.float64
    dtype = torch.float32 if widens else recipe.dtype
    if recipe.axis != 1 or any(value is not None for value in deprecated.values()):
        return None
    if reduction not in ("mean", "sum", "none") or type(label_smoothing) not in (int, float):
        return None
    if not 0 <= label_smoothing <= 1 or not _is_like(target, (shape[0], *shape[2:]), torch.long, device):
        return None
    if weight is not None and (weight.requires_grad or not _is_like(weight, shape[1:2], dtype, device)):
        return None
    weight = None if weight is None else weight.to(wide_dtype(weight), copy=True)
    counted = target.flatten() != ignore_index
    targets = target.flatten() * counted
    loss = _Loss(_criterion(recipe, label_smoothing, weight), recipe.operations, 1, reduction != "none", since)
    # In fp16 the gradient would underflow before the loss scale reached it.
    early &= loss.summed and torch.is_grad_enabled() and torch.float16 not in (recipe.rows.dtype, recipe.dtype)
    with torch.autocast(device.type, enabled=False):
        value, best = _CrossEntropy.apply(loss, early, targets, counted, recipe.flat_rows(), *recipe.inputs())
    recipe.best[:] = [best]
    if reduction == "mean":  # of no target it is NaN, with a gradient of zero
        count = (counted if weight is None else weight[targets] * counted).sum()
        value = (value / divisor(count)).where(count != 0, torch.nan)
    result: Tensor = (value if loss.summed else value.view(target.shape)).to(dtype)
    return result


def _is_like(tensor: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    return is_ordinary(tensor) and (tensor.shape, tensor.dtype, tensor.device) == (shape, dtype, device)


def argmax(recipe: Recipe, dim: Any = None, keepdim: bool = False, **others: Any) -> Tensor | None:
    """As `Tensor.argmax` over the classes, which a loss of the same rows has found already. None for another axis."""
    if others or not recipe.is_class_axis(dim):
        return None
    if not recipe.best:
        with torch.no_grad(), torch.autocast(recipe.rows.device.type, enabled=False):
            rows, wanted = recipe.flat_rows(), [False] * len(recipe.sources)
            zeros = rows.new_zeros(len(rows), 1, dtype=torch.long)
            recipe.best.append(score(rows, recipe.sources, zeros, zeros, _criterion(recipe), wanted).best)
    best = recipe.best[0].view(*recipe.shape[: recipe.axis], *recipe.shape[recipe.axis + 1 :]).clone()
    return best.unsqueeze(recipe.axis) if keepdim else best
