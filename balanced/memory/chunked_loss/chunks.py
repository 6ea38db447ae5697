"""A linear layer, its cross-entropy and their gradients, some rows at a time."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from balanced.memory.chunked_loss.recipe import Operation, Sources
from balanced.replication.sync_batchnorm.moments import wide_dtype

# Each chunk reads and writes the weight's whole gradient, which takes as long as the products of some hundred rows.
# On a GPU it must also outlast the launches of its kernels.
_CPU_ROWS, _GPU_ROWS, _FEWEST_GPU_ROWS = 256, 1024, 512
_GPU_BYTES = 128 * 2**20, 256 * 2**20  # the range for a chunk, unless its fewest rows need more
_TILE = 128  # rows


@dataclass
class OneChunk:
    """The profiler's setting, which makes a pass the same ops at any number of rows, and memory a line in the rows.

    A loss then runs as one chunk: of all its rows, or with `full` of exactly as many as a chunk can take, which gives
    wrong values. A real pass is like the first while its rows fit one chunk, and then like the second.
    """

    full: bool
    fill: float | None = None  # the fewest rows that a loss had, in full chunks; None if none ran in chunks


_profiled = threading.local()


@contextmanager
def one_chunk(full: bool) -> Iterator[OneChunk]:
    """The context in which this thread's losses follow `OneChunk`."""
    outer, _profiled.setting = getattr(_profiled, "setting", None), OneChunk(full)
    try:
        yield _profiled.setting
    finally:
        _profiled.setting = outer


class Criterion(NamedTuple):
    """The loss of a row: from the layer's output through `steps` to cross-entropy, in at least `dtype`."""

    steps: Sequence[Operation]
    dtype: torch.dtype
    smoothing: float = 0.0
    class_weights: Tensor | None = None


class Scores(NamedTuple):
    """Each row's loss and likeliest class, and the gradients of the rows and of the sources after the input."""

    losses: Tensor
    best: Tensor
    grads: list[Tensor | None]


def chunk_rows(device: torch.device, row_bytes: int) -> int:
    """How many rows a chunk takes, if each needs `row_bytes`."""
    if device.type != "cuda":
        return _CPU_ROWS
    least, most = (size // row_bytes for size in _GPU_BYTES)
    return max(min(max(_GPU_ROWS, least), most) // _TILE * _TILE, _FEWEST_GPU_ROWS)


def _spans(rows: Tensor, size: int) -> list[slice | Tensor]:
    if (setting := getattr(_profiled, "setting", None)) is None:
        return [slice(start, start + size) for start in range(0, len(rows), size)]
    setting.fill = min(setting.fill or len(rows), len(rows) / size)
    return [torch.arange(size, device=rows.device) % len(rows) if setting.full else slice(None)]


def _add_product(total: Tensor | None, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`total + a @ b` in `dtype`, which may be wider than the factors'."""
    if dtype == a.dtype:
        return a @ b if total is None else total.addmm_(a, b)
    if a.is_cuda and torch.cuda.get_device_capability(a.device)[0] >= 8:
        return torch.mm(a, b, dtype) if total is None else torch.addmm(total, a, b, dtype, out=total)
    return (a @ b).to(dtype) if total is None else total.add_(a @ b)


def _softmax(logits: Tensor, targets: Tensor, criterion: Criterion, in_place: bool) -> tuple[list[Tensor], Tensor]:
    """The columns that `_losses` needs, and the gradient of each row's loss by its logits.

    The probabilities stay in the logits' dtype. bf16 would round one that is near 1, so the target's is taken from
    the sum of the others.
    """
    wide, smoothing, weights = wide_dtype(logits), criterion.smoothing, criterion.class_weights
    top, best = logits.max(1, keepdim=True)
    columns = [best, top, logits.gather(1, targets)]
    if smoothing:
        mean = logits.mean(1, dtype=wide) if weights is None else logits.to(wide) @ weights.to(wide) / len(weights)
        columns.append(mean[:, None])
    grad = torch.softmax(logits, 1, out=logits if in_place else None)
    likeliest = grad.gather(1, best)
    others = grad.scatter_(1, targets, 0).sum(1, keepdim=True, dtype=wide)
    own, spread = _shares(targets, criterion)
    if weights is not None:
        grad.mul_(own + spread)
    at_target = spread - (own + spread) * others if smoothing or weights is not None else -others
    grad.scatter_(1, targets, at_target.to(grad.dtype))
    if smoothing:
        grad.sub_(smoothing / grad.size(1) * (1 if weights is None else weights))
    return [*columns, likeliest, others], grad


def _shares(targets: Tensor, criterion: Criterion) -> tuple[Any, Any]:
    """The weight in a row's loss of its target, and of all classes by smoothing."""
    smoothing, weights = criterion.smoothing, criterion.class_weights
    if weights is None:
        return 1 - smoothing, smoothing
    return (1 - smoothing) * weights[targets], smoothing * weights.mean()


def _losses(columns: list[Tensor], targets: Tensor, criterion: Criterion) -> Tensor:
    top, chosen, *mean, likeliest, others = columns
    over_top = -likeliest.to(others.dtype).log()  # the target's own probability may have underflowed
    losses = torch.where(others < 0.5, -torch.log1p(-others), top.to(others.dtype) - chosen + over_top)
    own, spread = _shares(targets, criterion)
    if criterion.smoothing or criterion.class_weights is not None:
        losses = own * losses
    return losses + spread * (top + over_top) - criterion.smoothing * mean[0] if mean else losses


def _through_steps(
    inputs: Sources,
    operands: list[Tensor],
    targets: Tensor,
    scale: Tensor | None,
    criterion: Criterion,
    wanted: bool,
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """`_softmax` after the layer and the steps. The gradients, if `wanted`, are of its output and the operands.

    It holds edges of the graph in place of tensors, so that each form of the logits is freed as early as can be.
    """
    with torch.set_grad_enabled(wanted):
        logits = F.linear(*inputs)
        first = get_gradient_edge(logits) if wanted else None
        for step in criterion.steps:
            logits = step(logits, [None, None, None, *operands])
        logits = logits.to(torch.promote_types(logits.dtype, criterion.dtype))
        logits = logits.float() if logits.dtype == torch.float16 else logits  # most probabilities would underflow
    columns, grad = _softmax(logits.detach(), targets, criterion, in_place=False)
    if first is None:
        return columns, [grad]
    last = get_gradient_edge(logits)
    by: list[Any] = [first, *(each for each in operands if each.requires_grad)]
    del logits
    with torch.autograd.set_multithreading_enabled(False):
        return columns, torch.autograd.grad(last, by, grad if scale is None else grad.mul_(scale))


def score(
    rows: Tensor, sources: Sources, targets: Tensor, scale: Tensor, criterion: Criterion, wanted: Sequence[bool]
) -> Scores:
    """The losses of `rows`, and the `wanted` gradients of their sum, in which each counts `scale` times.

    `targets` and `scale` are columns. `wanted` is for `rows` and for the sources after the layer's input.
    Call it without autocast or gradients.
    """
    (wants_rows, wants_weight, wants_bias), low, wide = wanted[:3], rows.dtype, wide_dtype(rows)
    weight, bias = (None if each is None else each.detach().to(low) for each in sources[1:3])
    assert weight is not None
    operands = [each.detach().requires_grad_(wants) for each, wants in zip(sources[3:], wanted[3:], strict=True)]
    trained = [each for each in operands if each.requires_grad]
    plain = not criterion.steps and low != torch.float16 and torch.promote_types(low, criterion.dtype) == low
    size = chunk_rows(rows.device, len(weight) * low.itemsize * (1 if plain else 3))
    spans = _spans(rows, size)
    alone = len(spans) == 1 and isinstance(spans[0], slice)
    summed = low if alone else wide

    # Scaling the rows in place of the logits' gradient spares a pass over each chunk.
    scales_rows = not trained and low != torch.float16
    factor = scale if scales_rows else torch.ones_like(scale)
    scaled = torch.mul(rows, factor, out=torch.empty_like(rows)) if wants_weight else rows
    grad_rows, grad_weight, grad_bias = torch.empty_like(rows) if wants_rows else None, None, None
    grad_operands, found = [torch.zeros_like(each, dtype=wide_dtype(each)) for each in trained], []
    for span in spans:
        if plain:
            columns, grad = _softmax(F.linear(rows[span], weight, bias), targets[span], criterion, in_place=True)
        else:
            inputs = rows[span].detach().requires_grad_(any(wanted)), weight, bias
            own = None if scales_rows else scale[span]
            columns, (grad, *more) = _through_steps(inputs, operands, targets[span], own, criterion, any(wanted))
            del inputs
            for total, part in zip(grad_operands, more, strict=True):
                total.add_(part)
        found.append(columns)
        if grad_rows is not None:
            grad_rows[span] = grad @ weight
        if alone:  # its gradient can take the place of the cast weight
            del weight
        if wants_weight:
            grad_weight = _add_product(grad_weight, grad.T, scaled[span], summed)
        if wants_bias:
            grad_bias = _add_product(grad_bias, factor[span].T.to(low), grad, summed)
        del grad

    best, *columns = (torch.cat(column) for column in zip(*found, strict=True))
    if isinstance(spans[0], Tensor):
        best, *columns = (each[torch.arange(len(rows), device=rows.device) % size] for each in (best, *columns))
    remaining = iter(grad_operands)
    return Scores(
        _losses(columns, targets, criterion).squeeze(1),
        best.squeeze(1),
        [
            None if grad_rows is None else grad_rows.mul_(factor),
            grad_weight,
            None if grad_bias is None else grad_bias.squeeze(0),
            *(next(remaining) if each.requires_grad else None for each in operands),
        ],
    )
