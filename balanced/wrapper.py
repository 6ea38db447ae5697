"""`BalancedDataParallel`: `nn.DataParallel` with a smaller share for device 0."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from balanced.core.ambiguity import Proven
from balanced.core.batch import count_rows, cut, unmark
from balanced.core.devices import DeviceLike, DeviceStream, all_gpus, parse_device, resolve_devices
from balanced.core.metrics import divisor, score
from balanced.core.split import make_splitter
from balanced.data_parallel.scatter_gather import ScatterGather
from balanced.memory.chunked_loss.heads import chunked
from balanced.replication.replicate import evaluating, is_lazy, refuse_nested
from balanced.replication.sync_batchnorm.layers import POLICIES, scripted_norm
from balanced.utils import pytree
from balanced.utils.errors import ReplicaWarning, SettingError, one_of
from balanced.whole_batch.features import Features
from balanced.whole_batch.loss import WholeBatchLoss

_TRAINER = (
    "The Trainer of transformers is not supported with uneven shares: with num_items_in_batch each replica returns a "
    "part of the loss, and Trainer's mean of those parts gives a wrong gradient. Use BalancedStep or balanced train, "
    "or in a loop of your own take .sum() of the parts."
)
_STAGES = ("replicate", "scatter", "parallel_apply", "gather")


def _add_prefix(net: "BalancedDataParallel", state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let a bare module's state dict load too."""
    keys = [key for key in state if key.startswith(prefix)]
    bare = set(net.module.state_dict())
    names = [key.removeprefix(prefix) for key in keys]
    wrapped = sum(name.startswith("module.") and name.removeprefix("module.") in bare for name in names)
    if sum(name in bare for name in names) > wrapped:
        state.update({f"{prefix}module.{name}": state.pop(key) for key, name in zip(keys, names, strict=True)})


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


# Scripts and libraries unwrap a model by `isinstance(model, nn.DataParallel)`. None of its code is used.
class BalancedDataParallel(nn.DataParallel[nn.Module]):
    """A replacement for `nn.DataParallel` in which device 0 takes at most `gpu0_bsz` rows of each call.

    Args:
        gpu0_bsz: The cap for device 0. None is an even split.
        module: The model, on the first device.
        device_ids: Indices, strings or `torch.device`s; repeats and `cpu` are allowed. Every GPU by default.
        output_device: Where outputs are gathered. The first device by default.
        dim: The batch axis of inputs and outputs.
        batchnorm: `sync` for statistics of the whole batch, `local` for each share's own.
        output_dim: The batch axis of the outputs where it is not `dim`: a number, or a tuple or dict of them.
        chunked_loss: In `loss`, take a wide last layer and its cross-entropy in chunks, and never all logits.
    """

    _scatter_gather: ScatterGather | None = None  # made in the first call
    _chunked_loss = False  # for wrappers that were pickled without it

    def __init__(
        self,
        gpu0_bsz: int | None,
        module: nn.Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
        *,
        batchnorm: str = "sync",
        output_dim: Any = None,
        chunked_loss: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        if not isinstance(module, nn.Module):
            raise SettingError(f"module={module!r} is not an nn.Module: call BalancedDataParallel(gpu0_bsz, module).")
        one_of("batchnorm", batchnorm, POLICIES)
        one_of("chunked_loss", chunked_loss, (True, False))
        refuse_nested(module)
        for stage in _STAGES:
            if getattr(type(self), stage) is not getattr(nn.DataParallel, stage):
                raise SettingError(
                    f"{type(self).__name__}.{stage} would never be called: remove it. Mark inputs with balanced.whole "
                    "or balanced.along, give output_dim, or use .loss() to leave outputs on their devices."
                )
        if device_ids is not None and (isinstance(device_ids, str) or not isinstance(device_ids, Iterable)):
            raise SettingError(
                f"device_ids={device_ids!r} is not a list: use one such as [0, 1], or None for all GPUs."
            )
        entries = [] if device_ids is None else list(device_ids)
        self._devices = resolve_devices(entries, "device_ids") if entries else all_gpus()
        if len(self._devices) > 1 and (limit := scripted_norm(module)):
            warnings.warn(limit, stacklevel=2)
        self.module, self.gpu0_bsz, self.dim = module, gpu0_bsz, dim
        self.training = module.training
        make_splitter(len(self._devices), gpu0_bsz)  # a wrong value fails here, not at the first call
        self._batchnorm = batchnorm
        self._output_dim, self._chunked_loss = output_dim, chunked_loss
        self._proven: Proven = set()
        self._output = next(iter(self._devices), None)
        if output_device is not None:
            self._output = parse_device(output_device, f"output_device={output_device!r}")
        if len(self._devices) == 1:
            module.to(self._devices[0])
        self.register_load_state_dict_pre_hook(_add_prefix)

    @property
    def device_ids(self) -> list[int | torch.device]:  # type: ignore[override]
        return [d.index if d.type == "cuda" else d for d in self._devices]

    @property
    def output_device(self) -> int | torch.device | None:  # type: ignore[override]
        return self._output.index if self._output is not None and self._output.type == "cuda" else self._output

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(_forward, *args, **kwargs)

    def call(self, function: str | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Split like `forward`, but run the method of that name, or `function(module, *args, **kwargs)`."""
        return self._run(function, args, kwargs, self._output_dim if function is _forward else None)

    def loss(self, loss_fn: Callable[..., tuple[Any, ...]], /, *args: Any, **kwargs: Any) -> Tensor:
        """The batch's mean loss, taken inside the replicas, so that no output is gathered.

        `loss_fn(module, *args, **kwargs)` returns a share's summed loss and the count of its targets. Of a
        `WholeBatchLoss`, `forward` is called so, and `loss` gets the gathered features on the first device.
        """
        if isinstance(loss_fn, WholeBatchLoss):
            total, sums = score(loss_fn.loss(self.module, self._run(loss_fn.forward, args, kwargs, None, True)))
            return (total / divisor(sums.count)).to(self._output, total.dtype)

        def summed(module: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            loss, sums = score((chunked(loss_fn) if self._chunked_loss else loss_fn)(module, *args, **kwargs))
            return loss, sums.count

        losses, counts = self._run(summed, args, kwargs, None)
        loss: Tensor = losses.sum()
        return (loss / divisor(counts.sum())).to(loss.dtype)

    def _shares(self, size: int) -> list[int]:
        return make_splitter(len(self._devices), self.gpu0_bsz).shares(size)

    def _flow(self) -> ScatterGather:
        if self._scatter_gather is None:
            self._scatter_gather = ScatterGather(self._devices, self._batchnorm, self.dim)
        return self._scatter_gather

    def _run(
        self, function: str | Callable[..., Any], args: Any, kwargs: Any, output_dim: Any, features: bool = False
    ) -> Any:
        """With `features`, the outputs are those of a `WholeBatchLoss`'s `forward`, and stay on the first device."""
        # torch.compile cannot trace the making of replicas. As a decorator, this would load it on import.
        if len(self._devices) > 1 and torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(function, args, kwargs, output_dim, features)

        def apply(module: nn.Module, shard: Any) -> Any:
            bound = getattr(module, function) if isinstance(function, str) else partial(function, module)
            return bound(*shard["args"], **shard["kwargs"])

        batch = {"args": args, "kwargs": kwargs}
        size = count_rows(batch, self.dim, "inputs", self._proven) if len(self._devices) > 1 else None
        if size is None and len(self._devices) > 1 and count_rows(batch, 0, "inputs"):
            raise ValueError(f"No input has an axis {self.dim} to split: set dim to the batch axis.")
        if not size:
            first = next(iter(self._devices), None)
            return _moved(apply(self.module, _moved(unmark(batch), first)), first if features else self._output)
        if "num_items_in_batch" in kwargs and len(set(self._shares(size))) > 1:
            warnings.warn(_TRAINER, ReplicaWarning, stacklevel=2)
        if is_lazy(self.module):
            with torch.no_grad(), evaluating(list(self.module.modules())):
                apply(self.module, _moved(cut(batch, slice(0, min(size, 2)), size, self.dim), self._devices[0]))
        shares = self._shares(size)
        if not features:
            return self._flow()(apply, self.module, batch, shares, self._output, output_dim)

        def extract(replica: nn.Module, shard: Any, stream: DeviceStream) -> Features:
            return Features.of(apply(replica, shard), shares[stream.index], stream)

        return self._flow().features(extract, self.module, batch, shares).value()

    def extra_repr(self) -> str:
        return f"gpu0_bsz={self.gpu0_bsz}, device_ids={self.device_ids}, dim={self.dim}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_proven": set()} | state)  # the first release did not store it

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_scatter_gather": None}  # threads and streams are made anew


def _moved(value: Any, device: torch.device | None) -> Any:
    if device is None or all(t.device == device for t in pytree.tensors(value)):
        return value
    return pytree.map_tensors(lambda t: t.to(device), value)
