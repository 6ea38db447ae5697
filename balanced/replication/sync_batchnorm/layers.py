"""BatchNorm for a batch that is spread over replicas.

Under `sync` the replicas meet in each layer and normalise with the whole batch's moments; under `local`
each uses its own. Either way a replica only notes its moments, and `update_running` pools them after
the step. So an idle device stays current, and a step that is redone is counted once.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from balanced.replication.sync_batchnorm.functional import Moments, Normalise, pooled, size_of, wide_dtype
from balanced.utils import torch_internals
from balanced.utils.errors import SettingError
from balanced.utils.torch_internals import BatchNorm

POLICIES = ("sync", "local")
DEVICE0 = "device0"  # the layers are left alone, as `nn.DataParallel` leaves them
Call = tuple[int, int]  # (earlier calls of that layer in this pass, layer)


def norm_layers(modules: Sequence[nn.Module], policy: str = "sync") -> list[BatchNorm]:
    """The layers that `policy` takes over."""
    return [module for module in modules if isinstance(module, BatchNorm) and policy != DEVICE0]


def scripted_norm(module: nn.Module) -> str | None:
    """What to tell the user if TorchScript holds a BatchNorm layer, which no policy can take over."""
    for name, inner in module.named_modules(prefix="model"):
        if isinstance(inner, torch.jit.ScriptModule) and "BatchNorm" in inner.original_name:
            return (
                f"{name} is BatchNorm inside TorchScript: it normalises each share alone, and only one share's running "
                "statistics are kept. Leave the BatchNorm layers unscripted."
            )
    return None


def uses_batch_statistics(layers: Sequence[BatchNorm]) -> bool:
    return any(layer.training or layer.running_mean is None for layer in layers)


def normalises(module: nn.Module) -> bool:
    return uses_batch_statistics(norm_layers(list(module.modules())))


def syncs_batchnorm(module: nn.Module, policy: str, devices: int) -> bool:
    return policy == "sync" and devices > 1 and normalises(module)


@dataclass(frozen=True)
class PassMoments:
    """The moments that one pass of one replica saw, side by side in the order of `calls`."""

    calls: tuple[Call, ...] = ()
    moments: Tensor | None = None


class _Redirect(TorchFunctionMode):
    """Catches `F.batch_norm` inside a layer, so that subclasses with a forward of their own work too."""

    def __init__(self, normalise: Callable[..., Tensor]) -> None:
        self._normalise = normalise

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"]:
            return self._normalise(*args[:2], kwargs["weight"], kwargs["bias"], kwargs["eps"])
        return func(*args, **kwargs)


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


@cache
def _uncompiled_call() -> Callable[..., Any]:
    call: Callable[..., Any] = torch.compiler.disable(_call)
    return call


def _eagerly() -> Callable[..., Any]:
    """torch.compile must not trace a meeting. Asking it so would import it, which takes seconds."""
    return _uncompiled_call() if torch_internals.compiler_loaded() else _call


class BatchNormOverride:
    """Takes over one replica's BatchNorm layers for one pass. Without `sync` the policy is `local`."""

    def __init__(self, layers: Sequence[BatchNorm], sync: Normalise | None, shares: Sequence[int]) -> None:
        self._layers, self._sync, self._shares = layers, sync, shares
        self._seen: dict[Call, Moments] = {}  # with the unbiased variance under `local`, as torch gives it
        self._calls: Counter[int] = Counter()

    def install(self) -> None:
        for index, layer in enumerate(self._layers):
            # torch's SyncBatchNorm would run collectives of its own.
            plain = partial(BatchNorm.forward, layer) if isinstance(layer, nn.SyncBatchNorm) else layer.forward
            vars(layer)["forward"] = partial(_eagerly(), self._forward, index, plain)

    @contextmanager
    def installed(self) -> Iterator[None]:
        before = [vars(layer).get("forward") for layer in self._layers]
        self.install()
        try:
            yield
        finally:
            for layer, forward in zip(self._layers, before, strict=True):
                del vars(layer)["forward"]
                if forward is not None:
                    vars(layer)["forward"] = forward

    def noted(self) -> PassMoments:
        calls = tuple(sorted(self._seen))
        if not calls:
            return PassMoments()
        seen = [self._seen.pop(call) for call in calls]
        mean, variance = torch.cat([each.mean for each in seen]), torch.cat([each.variance for each in seen])
        runs = [(size, sum(len(each.mean) for each in run)) for size, run in groupby(seen, lambda each: each.size)]
        count = torch.cat([mean.new_full([width], size, dtype=wide_dtype(mean)) for size, width in runs])
        if self._sync is None:
            variance = variance * ((count - 1) / count.clamp(min=1))
        return PassMoments(calls, torch.stack([count, mean, variance]))

    def _forward(self, index: int, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        buffers = torch_internals.own_buffers(self._layers[index])
        counter, buffers["num_batches_tracked"] = buffers.get("num_batches_tracked"), None  # `update_running` counts
        try:
            with _Redirect(partial(self._normalise, index)):
                return plain(*args, **kwargs)
        finally:
            buffers["num_batches_tracked"] = counter

    def _normalise(
        self, index: int, x: Tensor, running: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        own: Moments | None
        if self._sync is None:
            y, own = self._by_share(x, weight, bias, eps)
        else:
            y, own = self._sync(index, x, weight, bias, eps)
        if running is not None:
            if own is not None:
                self._seen[self._calls[index], index] = own
            self._calls[index] += 1
        return y

    def _by_share(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Moments]:
        if size_of(x) == 1 == sum(self._shares):
            raise SettingError(
                "BatchNorm cannot normalise a batch or micro-batch of one row: change the batch size "
                "so that none is left over, or use fewer micro-batches. If they were added to fit memory, make room."
            )
        if size_of(x) == 1:
            raise SettingError(
                f"BatchNorm cannot normalise a share of one row, and the split is {list(self._shares)}: "
                "give each device no rows or at least two, or use batchnorm=sync."
            )
        mean, unbiased = x.new_zeros(2, x.size(1), dtype=wide_dtype(x) if weight is None else weight.dtype)
        return F.batch_norm(x, mean, unbiased, weight, bias, True, 1.0, eps), Moments(size_of(x), mean, unbiased)


def aligned(noted: PassMoments, calls: Sequence[Call], layers: Sequence[BatchNorm]) -> Tensor:
    """`noted.moments` laid out for `calls`, with a count of zero for those that this replica did not make."""
    if noted.moments is not None and noted.calls == tuple(calls):
        return noted.moments
    like = layers[calls[0][1]].running_mean
    assert like is not None
    parts = {call: like.new_zeros(3, layers[call[1]].num_features) for call in calls}
    if noted.moments is not None:
        parts.update(zip(noted.calls, noted.moments.split([parts[c].size(1) for c in noted.calls], 1), strict=True))
    return torch.cat(list(parts.values()), 1).to(wide_dtype(like))


@torch.no_grad()
def update_running(layers: Sequence[BatchNorm], calls: Sequence[Call], moments: Tensor) -> None:
    """Move the running statistics as one device would have. `moments` is [replicas, 3, channels of `calls`]."""
    count, mean, variance = pooled(moments)
    unbiased = variance * count / (count - 1).clamp(min=1)
    widths = [layers[index].num_features for _, index in calls]
    placed = zip(calls, zip(mean.split(widths), unbiased.split(widths), strict=True), strict=True)
    for _, group in groupby(placed, key=lambda entry: entry[0][0]):  # no layer occurs twice in a group
        entries: list[tuple[Any, tuple[Tensor, Tensor]]] = [(layers[index], new) for (_, index), new in group]
        torch_internals.add_all([layer.num_batches_tracked for layer, _ in entries], 1)
        rates = [1 / int(m.num_batches_tracked) if m.momentum is None else m.momentum for m, _ in entries]
        for row, name in enumerate(("running_mean", "running_var")):
            running = [getattr(layer, name) for layer, _ in entries]
            ends = [new[row].to(old.dtype) for old, (_, new) in zip(running, entries, strict=True)]
            torch_internals.lerp_all(running, ends, rates)
