"""Taking over the BatchNorm layers of a replica.

Under `sync` the replicas normalise with the whole batch's moments, as SyncBatchNorm does; under `local` each uses its
own. Either way a replica only records its moments, and `running_stats` pools them after the step. So an idle device
stays current, and a step that is redone is counted once.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from balanced.replication.sync_batchnorm.functional import Normalise
from balanced.replication.sync_batchnorm.moments import size_of, wide_dtype
from balanced.utils import torch_internals
from balanced.utils.errors import ReplicaWarning, RunError, SettingError
from balanced.utils.second_pass import in_second_pass
from balanced.utils.torch_internals import BatchNorm

_CHANGED_IN_FORWARD = (
    "The forward pass switches BatchNorm to training mode, or sets its momentum for one call. Replicas cannot follow "
    "that, so the statistics differ from one device's. Make the change before the call."
)
POLICIES = ("sync", "local")
DEVICE0 = "device0"  # the layers are left alone, as `nn.DataParallel` leaves them
Call = tuple[int, int]  # (earlier calls of that layer in this pass, layer)
_STOCK_FORWARD = BatchNorm.forward
_INPUT_RANKS: dict[type, tuple[int, ...]] = {nn.BatchNorm1d: (2, 3), nn.BatchNorm2d: (4,), nn.BatchNorm3d: (5,)}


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
    """Whether any of the layers would normalise with the batch's moments, and not with running ones."""
    return any(layer.training or layer.running_mean is None for layer in layers)


def normalises(module: nn.Module) -> bool:
    """`uses_batch_statistics` for all of a module's layers."""
    return uses_batch_statistics(norm_layers(list(module.modules())))


def syncs_batchnorm(module: nn.Module, policy: str, devices: int) -> bool:
    """Whether the replicas of this module must all-reduce in its BatchNorm layers."""
    return policy == "sync" and devices > 1 and normalises(module)


@dataclass(frozen=True)
class PassMoments:
    """The moments that one pass of one replica saw, side by side in the order of `calls`."""

    calls: tuple[Call, ...] = ()
    stacked: Tensor | None = None


class _Seen(NamedTuple):
    """What one call of a layer adds to the running statistics, as its kernel gave it."""

    size: int
    mean: Tensor
    spread: Tensor  # `invstd` under `sync`, and the unbiased variance under `local`
    eps: float


def _by_run(values: Sequence[float], widths: Sequence[int], like: Tensor) -> Tensor:
    """Each value repeated by its width, with one op for each run of equal values."""
    runs = groupby(zip(values, widths, strict=True), lambda pair: pair[0])
    dtype = wide_dtype(like)
    return torch.cat([like.new_full([sum(width for _, width in run)], value, dtype=dtype) for value, run in runs])


class _Redirect(TorchFunctionMode):
    """Catches `F.batch_norm` inside a layer, so that subclasses with a forward of their own work too."""

    def __init__(self, normalise: Callable[..., Tensor]) -> None:
        self._normalise = normalise

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"]:
            return self._normalise(*args[:2], kwargs["weight"], kwargs["bias"], kwargs["eps"])
        return func(*args, **kwargs)


@cache
def _untraced_call(compiler_loaded: bool) -> Any:
    """`call(function, ...)`, which torch.compile does not trace. Telling it so would import it, which takes seconds."""

    def call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return torch.compiler.disable(call) if compiler_loaded else call


class BatchNormOverride:
    """Takes over one replica's BatchNorm layers for one pass. Without `sync` the policy is `local`."""

    def __init__(self, layers: Sequence[BatchNorm], sync: Normalise | None, shares: Sequence[int]) -> None:
        self._layers, self._sync, self._shares = layers, sync, shares
        self._seen: dict[Call, _Seen] = {}
        self._calls: Counter[int] = Counter()
        self._momenta: set[tuple[int, float | None]] = set()  # that each layer had in its calls
        self._in_eval_mode = sum(map(bool, shares)) > 1 and not uses_batch_statistics(layers)

    def install(self) -> None:
        """Replace each layer's `forward` for good, as on a replica that lasts for one call."""
        call = _untraced_call(torch_internals.compiler_loaded())
        for index, layer in enumerate(self._layers):
            # torch's SyncBatchNorm would run collectives of its own.
            plain = partial(BatchNorm.forward, layer) if isinstance(layer, nn.SyncBatchNorm) else layer.forward
            stock = getattr(plain, "__func__", None) is _STOCK_FORWARD
            ranks = _INPUT_RANKS.get(type(layer), ()) if stock else ()
            vars(layer)["forward"] = partial(call, self._forward, index, plain, ranks)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """`install` for a block."""
        before = [vars(layer).get("forward") for layer in self._layers]
        self.install()
        try:
            yield
        finally:
            for layer, forward in zip(self._layers, before, strict=True):
                del vars(layer)["forward"]
                if forward is not None:
                    vars(layer)["forward"] = forward

    def take_moments(self) -> PassMoments:
        """The moments that the pass has recorded, which are then forgotten."""
        calls = tuple(sorted(self._seen))
        if not calls:
            return PassMoments()
        if self._in_eval_mode or any(self._layers[i].momentum != momentum for i, momentum in self._momenta):
            warnings.warn(_CHANGED_IN_FORWARD, ReplicaWarning, stacklevel=2)
        sizes, means, spreads, epsilons = zip(*map(self._seen.pop, calls), strict=True)
        mean, spread, widths = torch.cat(means), torch.cat(spreads), list(map(Tensor.numel, means))
        count = _by_run(sizes, widths, mean)
        if self._sync is None:
            variance = spread * ((count - 1) / count.clamp(min=1))
        else:
            variance = (spread.pow(-2) - _by_run(epsilons, widths, mean)).clamp(min=0)
        return PassMoments(calls, torch.stack([count, mean, variance]))

    def _forward(self, index: int, plain: Callable[..., Any], ranks: tuple[int, ...], *args: Any, **kwargs: Any) -> Any:
        """`ranks` are those of the inputs for which the layer would do nothing but normalise."""
        layer: Any = self._layers[index]
        if layer.training and len(args) == 1 and not kwargs and type(args[0]) is Tensor and args[0].dim() in ranks:
            running = layer.running_mean if layer.track_running_stats else None
            return self._normalise(index, args[0], running, layer.weight, layer.bias, layer.eps)
        buffers = torch_internals.own_buffers(layer)
        counter, buffers["num_batches_tracked"] = buffers.get("num_batches_tracked"), None  # `update_running` counts
        try:
            with _Redirect(partial(self._normalise, index)):
                return plain(*args, **kwargs)
        finally:
            buffers["num_batches_tracked"] = counter

    def _normalise(
        self, index: int, x: Tensor, running: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        for each in running, weight, bias:  # SyncBatchNorm's kernels would read past the end
            if each is not None and each.numel() != x.size(1):
                raise RunError(f"A BatchNorm layer of {each.numel()} channels got an input of shape {list(x.shape)}.")
        y, own = self._sync(index, x, weight, bias, eps) if self._sync else self._by_share(x, weight, bias, eps)
        if running is not None and not in_second_pass():
            if own is not None:
                self._seen[self._calls[index], index] = _Seen(*own, eps)
            self._calls[index] += 1
            self._momenta.add((index, self._layers[index].momentum))
        return y

    def _by_share(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, tuple[int, Tensor, Tensor]]:
        if size_of(x) == 1 == sum(self._shares):
            raise SettingError(
                "BatchNorm cannot normalise a batch or micro-batch of one row: change the batch size "
                "so that none is left over, or use fewer micro-batches. If they were added to fit memory, free some."
            )
        if size_of(x) == 1:
            raise SettingError(
                f"BatchNorm cannot normalise a share of one row, and the split is {list(self._shares)}: "
                "give each device no rows or at least two, or use batchnorm=sync."
            )
        mean, unbiased = x.new_zeros(2, x.size(1), dtype=wide_dtype(x) if weight is None else weight.dtype)
        return F.batch_norm(x, mean, unbiased, weight, bias, True, 1.0, eps), (size_of(x), mean, unbiased)
