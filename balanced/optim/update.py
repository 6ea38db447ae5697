"""From the gradient of a summed loss to an optimizer step: precision, the one division, and clipping."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from balanced.comm.collectives import gather
from balanced.comm.copy import by_dtype, fetch
from balanced.core.devices import DeviceStream, fork
from balanced.core.metrics import Sums, divisor
from balanced.optim.fused_adam import QuickAdam
from balanced.utils import torch_internals
from balanced.utils.errors import SettingError, one_of

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
PRECISIONS = ("fp32", "fp64", "bf16", "fp16")
_LAYOUTS = torch.strided, torch.sparse_coo
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The loss is a sum, so it starts far below the 65536 that suits a mean.
_FIRST_SCALE, _GROW_AFTER, _LEAST_SCALE = 128.0, 2000, 2.0**-24


def check_clip_norm(name: str, value: Any) -> None:
    """Refuse a clipping norm that is neither None nor a number above 0."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, int | float) or not value > 0):
        raise SettingError(f"{name}={value!r} is not valid: use a number above 0, or null for no clipping.")


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its `step` must be given a closure, as L-BFGS's must."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def fuse(optimizer: Optimizer) -> None:
    """Let Adam use its fused CUDA kernel, which is faster and needs no scratch memory, unless the user chose."""
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in optimizer.param_groups:
            open_choice = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
            if open_choice and all(p.is_cuda and p.is_floating_point() for p in group["params"]):
                group["fused"] = True


def optimizer_like(template: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """`template` over other groups. The user's function is not called again: it may group by shape or name."""
    optimizer = object.__new__(type(template))
    vars(optimizer).update(vars(template), param_groups=groups, state=defaultdict(dict))
    vars(optimizer).pop("step", None)  # a scheduler binds one to the instance
    return optimizer


def keep_kernel_choice(saved: list[dict[str, Any]], current: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Saved parameter groups, with the choice of kernel that suits today's devices."""
    if [len(group["params"]) for group in saved] != [len(group["params"]) for group in current]:
        raise ValueError("The saved optimizer has other parameter groups than this one.")
    choices = ("fused", "foreach", "capturable")
    return [old | {key: new[key] for key in choices if key in new} for old, new in zip(saved, current, strict=True)]


def sparse_weights(modules: Iterable[nn.Module]) -> set[int]:
    """The ids of the weights whose gradients are sparse."""
    return {id(m.weight) for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse}


def separate_gradients(weights: Iterable[Tensor]) -> None:
    """Clone gradients that share memory, because sums and scaling work in place.

    Autograd gives two weights the same memory if both are added to a single row, or if they are sparse embeddings
    whose outputs are added.
    """
    given = [(w, grad) for w in weights if (grad := w.grad) is not None and grad.layout in _LAYOUTS]
    stored, end = [_stored(grad) for _, grad in given], 0
    for start, i in sorted((each.data_ptr(), i) for i, each in enumerate(stored)):
        if start < end:
            weight, grad = given[i]
            weight.grad = grad.clone()
        else:
            end = start + stored[i].nbytes


def _stored(grad: Tensor) -> Tensor:
    return torch_internals.sparse_values(grad) if grad.is_sparse else grad


def scale_gradients(grads: list[Tensor], factor: Tensor) -> None:
    """Multiply one device's gradients, in place."""
    stored = [_stored(grad) for grad in grads]
    for group in by_dtype(stored):
        torch_internals.scale_all([stored[i] for i in group], factor.to(stored[group[0]].real.dtype))


def squared_norm(grads: list[Tensor], device: torch.device) -> Tensor:
    """That of one device's gradients, as a vector of one fp64 number."""
    dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
    if not dense:
        return torch.zeros(1, dtype=torch.float64, device=device)
    return torch.stack(torch_internals.norms(dense)).double().square().sum(0, keepdim=True)


def total_norm(squares: Mapping[DeviceStream, Tensor], home: DeviceStream) -> Tensor | None:
    """The norm from the devices' `squared_norm`, if there are any. Call it in `home`'s scope."""
    return gather(list(squares.values()), list(squares), home).sum().sqrt() if squares else None


class Update:
    """Autocast, fp16's loss scale, the division by the count and clipping: what every strategy's step has in common."""

    def __init__(self, precision: str = "fp32", clip_norm: float | None = None) -> None:
        one_of("precision", precision, PRECISIONS)
        check_clip_norm("clip_norm", clip_norm)
        self.precision, self.clip_norm = precision, clip_norm
        self.scale = _FIRST_SCALE if precision == "fp16" else 1.0
        self.skipped = 0
        self._good_steps = 0

    def autocast(self, device: torch.device, cache: bool = True) -> AbstractContextManager[Any]:
        """The context of a forward pass at this precision (AMP)."""
        dtype = HALF_DTYPES.get(self.precision)
        return nullcontext() if dtype is None else torch.autocast(device.type, dtype, cache_enabled=cache)

    def backward(self, loss: Tensor, scale: Tensor | None = None) -> None:
        """The backward pass, of the scaled loss under fp16. `scale` is `self.scale` as a tensor, for a CUDA graph."""
        if not loss.requires_grad:  # a shard may use no trainable weight
            return
        try:
            (loss if self.precision != "fp16" else loss * (self.scale if scale is None else scale)).backward()
        except BaseException:
            # Autograd keeps the nodes that were waiting, and all activations behind them, until this thread's next
            # backward pass. A retry needs that memory for its forward pass.
            torch.zeros((), device="cpu", requires_grad=True).backward()
            raise

    @torch.no_grad()
    def finish(
        self,
        grads: Mapping[DeviceStream, list[Tensor]],
        count: Tensor,
        averaged_over: int = 1,
        norm_of: Callable[[], Tensor] | None = None,
    ) -> bool:
        """Turn summed `grads` into the clipped mean gradient. False if fp16 overflowed: skip the step.

        Each element of the gradient is on one device only, and `count` is on the first. DDP has already
        divided by its number of ranks, which `averaged_over` undoes. `norm_of` gives the norm of a gradient of
        which other ranks hold parts.
        """
        home, *_ = streams = list(grads)
        squares = {}
        for stream in streams if self.needs_norm and not norm_of else ():
            with stream.scope():
                squares[stream] = squared_norm(grads[stream], stream.device)
        with home.scope():
            norm = norm_of() if norm_of and self.needs_norm else total_norm(squares, home)
            if (factor := self.factor(norm, count, averaged_over)) is None:
                return False
            if len(streams) > 1:
                fork(streams)
                self._factor = factor  # kept, as the other streams read it later
        for stream in streams:
            with stream.scope():
                scale_gradients(grads[stream], fetch(factor, home, stream))
        return True

    @property
    def needs_norm(self) -> bool:
        """Whether `factor` must be given the gradient's norm."""
        return self.clip_norm is not None or self.precision == "fp16"

    def factor(self, norm: Tensor | None, count: Tensor, averaged_over: int = 1) -> Tensor | None:
        """What `finish` multiplies the gradient by. None if fp16 overflowed."""
        factor = averaged_over / self.scale / divisor(count)
        if norm is None:
            return factor
        if self.precision == "fp16" and not self._rescale(math.isfinite(norm)):
            return None
        return factor if self.clip_norm is None else factor * (self.clip_norm / (norm * factor + 1e-6)).clamp(max=1)

    def _rescale(self, finite: bool) -> bool:
        self._good_steps = self._good_steps + 1 if finite else 0
        if not finite:
            self.scale = max(self.scale / 2, _LEAST_SCALE)
            self.skipped += 1
        elif self._good_steps % _GROW_AFTER == 0:
            self.scale *= 2
        return finite

    def state_dict(self) -> dict[str, Any]:
        return {"precision": self.precision, "scale": self.scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["precision"] == self.precision:
            self.scale, self._good_steps = state["scale"], state["good_steps"]


def take_step(
    optimizer: Optimizer, gradient: Callable[[], tuple[Sums, bool]], closure: bool, quick: QuickAdam | None = None
) -> Sums:
    """One optimizer step. `gradient` leaves the mean gradient in place and says if a step is to be taken with it."""
    if not closure:
        sums, due = gradient()
        if due and not (quick and quick.step()):
            optimizer.step()
        else:
            torch_internals.mark_stepped(optimizer)
        return sums
    seen: list[Sums] = []

    def evaluate() -> Any:
        seen.append(gradient()[0])
        return seen[-1].mean_loss()

    optimizer.step(evaluate)
    return seen[0]
