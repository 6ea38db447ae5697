"""What a `WholeBatchLoss`'s `forward` returns: checking it, gathering it, and passing its gradient back in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from balanced.comm.collectives import gather
from balanced.core.devices import DeviceStream, caller_stream
from balanced.core.metrics import LossFn
from balanced.utils import pytree
from balanced.utils.errors import RunError

FeatureGrads = Sequence[Tensor | None]  # for each tensor of some `Features`
_PLACEHOLDER = torch.empty(0, device="cpu")
_CONTRACT = "The forward of a WholeBatchLoss must return tensors with the shard's rows on axis 0"


class Column(NamedTuple):
    """One tensor of the features, whatever its rows."""

    path: str
    row_shape: tuple[int, ...]
    differentiable: bool


@dataclass(frozen=True)
class Features:
    """What `forward` returned for some rows, flattened."""

    layout: Any  # the value, with a placeholder for each tensor
    columns: Sequence[Column]
    tensors: Sequence[Tensor]
    stream: DeviceStream
    outputs: tuple[Any, ...] = ()  # as in `Sums`

    @classmethod
    def of(cls, value: Any, rows: int | None, stream: DeviceStream, shard: Any = None) -> "Features":
        """Check `value`, which is for a shard of `rows` rows, if they are known.

        Without gradients nothing shows which tensors would have one. All may, except those that came with the `shard`.
        """
        named = dict(_flattened(value, "features", rows))
        if not named:
            raise RunError(f"{_CONTRACT}, but returned none.")
        if torch.is_grad_enabled():
            tensors, wanted = list(named.values()), [tensor.requires_grad for tensor in named.values()]
        else:
            given = {id(t.untyped_storage()) for t in pytree.tensors(shard) if t.layout == torch.strided}
            wanted = [_is_inexact(t) and id(t.untyped_storage()) not in given for t in named.values()]
            tensors = [t.clone() for t in named.values()]  # a view, such as the first token's, keeps all its base alive
        columns = [Column(path, tuple(t.shape[1:]), w) for (path, t), w in zip(named.items(), wanted, strict=True)]
        return cls(pytree.map_tensors(lambda _: _PLACEHOLDER, value), columns, tensors, stream)

    @property
    def rows(self) -> int:
        return len(self.tensors[0])

    def detached(self) -> "Features":
        """The same values, without the autograd graph that made them."""
        return replace(self, tensors=[tensor.detach() for tensor in self.tensors])

    def value(self) -> Any:
        """The tensors, laid out as `forward` returned them."""
        tensors = iter(self.tensors)
        return pytree.map_tensors(lambda _: next(tensors), self.layout)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _flattened(value: Any, path: str, rows: int | None) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if not value.dim():
            raise RunError(f"{_CONTRACT}, but {path} is a scalar. Read a temperature from the model in `loss`.")
        if value.layout != torch.strided:
            raise RunError(f"{_CONTRACT}, but {path} is sparse: use to_dense().")
        if rows is not None and len(value) != rows:
            raise RunError(
                f"{_CONTRACT}, but {path} has the shape {list(value.shape)} for {rows} rows. Return two views of a "
                "sample as two tensors, and keep the batch axis first (squeeze() drops it for one row)."
            )
        yield path, value
    elif parts := pytree.children(value):
        for key, part in parts.items():
            yield from _flattened(part, pytree.child_path(path, value, key), rows)
    elif value is not None:
        raise RunError(f"{_CONTRACT}, but {path} is a {type(value).__name__}: make it a tensor, or leave it out.")


def common_columns(shards: Sequence[Sequence[Column]]) -> list[Column]:
    """The columns of the whole batch. It refuses shards that cannot be concatenated."""
    forms = [[f"{column.path} [{', '.join(map(str, ('rows', *column.row_shape)))}]" for column in s] for s in shards]
    if other := next((form for form in forms if form != forms[0]), None):
        raise RunError(
            f"The forward of a WholeBatchLoss returned {', '.join(forms[0])} for one shard and {', '.join(other)} for "
            "another. Return the same tensors for each, and pool or pad them to one size."
        )
    columns = zip(*shards, strict=True)
    return [each[0]._replace(differentiable=any(column.differentiable for column in each)) for each in columns]


def concatenate(shards: Sequence[Features], target: DeviceStream) -> Features:
    """The rows of all shards on `target`, differentiably."""
    columns, streams = common_columns([shard.columns for shard in shards]), [shard.stream for shard in shards]
    tensors = [gather(parts, streams, target) for parts in zip(*(shard.tensors for shard in shards), strict=True)]
    return Features(shards[0].layout, columns, tensors, target, tuple(x for shard in shards for x in shard.outputs))


class GatheredLoss:
    """`loss` on the features of all shards, as an ordinary loss function whose backward pass ends at those features."""

    def __init__(self, loss: LossFn, shards: Sequence[Features], target: DeviceStream) -> None:
        self._loss, self._rows = loss, [shard.rows for shard in shards]
        with torch.no_grad():
            self._whole = concatenate(shards, target)
        self.outputs = self._whole.outputs

    def __call__(self, model: nn.Module, shard: None = None) -> tuple[Any, ...]:
        whole = self._whole
        if torch.is_grad_enabled():  # copies, as the loss may not change a leaf in place
            pairs = zip(whole.tensors, whole.columns, strict=True)
            whole = replace(whole, tensors=[t.requires_grad_().clone() if c.differentiable else t for t, c in pairs])
        return self._loss(model, whole.value())

    def gradients(self) -> list[FeatureGrads]:
        """After the backward pass: each shard's part of the gradients, as views. None for what the loss left unused."""
        pairs = zip(self._whole.tensors, self._whole.columns, strict=True)
        grads = [tensor.grad if column.differentiable else None for tensor, column in pairs]
        parts = [[None] * len(self._rows) if grad is None else grad.split(self._rows) for grad in grads]
        return list(zip(*parts, strict=True))


class _Inject(torch.autograd.Function):
    """A zero whose backward pass gives each tensor a set gradient. That has fp16's loss scale in it already."""

    @staticmethod
    def forward(ctx: Any, grads: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*grads)
        return torch.zeros((), device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.saved_tensors


def surrogate_loss(features: Features, grads: FeatureGrads) -> Tensor:
    """A scalar from which a backward pass carries `grads` on, from the features to the weights."""
    pairs = [(t, grad) for t, grad in zip(features.tensors, grads, strict=True) if grad is not None and t.requires_grad]
    if not pairs:
        return torch.zeros((), device=features.stream.device)
    loss: Tensor = _Inject.apply([grad for _, grad in pairs], *(tensor for tensor, _ in pairs))
    return loss


def without_the_loss(forward: Callable[..., Any], model: nn.Module, shard: Any) -> tuple[Tensor, int]:
    """A `WholeBatchLoss`'s pass over one shard, as an ordinary loss function."""
    features = Features.of(forward(model, shard), None, caller_stream(0, next(model.parameters()).device))
    return surrogate_loss(features, [torch.ones_like(t) if t.requires_grad else None for t in features.tensors]), 1
