"""DistributedDataParallel's all-reduce, made to finish whatever this rank's backward pass reached."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from balanced.optim.update import sparse_weights
from balanced.utils import torch_internals
from balanced.utils.errors import SettingError
from balanced.utils.heartbeat import heartbeat

T = TypeVar("T")


class _Caller(nn.Module):
    """Runs the whole loss function inside DDP's forward, so that a task may call the model as it likes."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


class _Reach(torch.autograd.Function):
    """Reaches weights without giving them a gradient, which is enough for DDP to count them ready."""

    @staticmethod
    def forward(ctx: Any, sparse: set[int], *weights: Tensor) -> Tensor:
        ctx.weights = [weight if id(weight) in sparse else None for weight in weights]
        return weights[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if weight is None else _no_rows(weight) for weight in ctx.weights)


def _no_rows(weight: Tensor) -> Tensor:
    """DDP insists on a gradient for a sparse embedding."""
    return weight.detach()[:0].to_sparse(1).sparse_resize_(weight.shape, 1, 1)


def _own_copy(grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad.clone()


def _check_sparse(module: nn.Module, sparse: set[int]) -> None:
    """torch would fail in the first backward pass, and name no weight."""
    for name, inner in module.named_modules(prefix="model"):
        for key, weight in inner.named_parameters(recurse=False):
            tied = not sparse_weights([inner])
            if weight.requires_grad and id(weight) in sparse and (tied or dist.get_backend() == "nccl"):
                why = "it is tied to a sparse embedding" if tied else "NCCL takes no sparse gradients"
                raise SettingError(
                    f"parallel=ddp cannot train {name}.{key}, as {why}: "
                    "give the embedding sparse=False, or use parallel=balanced."
                )


class Reducer:
    """Drives DDP's all-reduce, also where an empty share, an unused weight or OOM leaves gradients missing."""

    def __init__(self, module: nn.Module, ranks: int) -> None:
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        # Buffers are shared after the step, from a rank that had samples. torch 2.13 renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self._sparse = sparse_weights(module.modules())
        _check_sparse(module, self._sparse)
        torch_internals.load_compiler()  # or DDP would, and the watchdog would take those seconds for a wait
        with heartbeat.wait():
            self._ddp = torch_internals.AnyDeviceDDP(
                _Caller(module), gradient_as_bucket_view=not self._sparse, **no_buffers
            )
        # On the nodes that DDP listens to, so that both hear of the same weights.
        self._nodes = [torch.autograd.graph.get_gradient_edge(weight).node for weight in self._weights]
        self._hooks = [node.register_hook(partial(self._note, i)) for i, node in enumerate(self._nodes)]
        if self._sparse:  # without bucket views DDP writes into the gradients, and two of them may share memory
            self._hooks += [weight.register_hook(_own_copy) for weight in self._weights]
        self._ranks = ranks
        self.begin()

    def covers(self, weights: Sequence[Tensor]) -> bool:
        """Whether those of `weights` that are trained are still the ones that it reduces."""
        return [id(weight) for weight in weights if weight.requires_grad] == list(map(id, self._weights))

    def begin(self) -> None:
        """Drop the gradients, and forget which weights were reached."""
        for weight in self._weights:
            weight.grad = None
        self._used: set[int] = set()
        self._ready: set[int] = set()
        self._armed = self._completing = False

    def _note(self, index: int, _: Any, grads: Sequence[Tensor | None]) -> None:
        if self._completing:
            return
        if grads[0] is not None or self._weights[index].grad is not None:  # the chunked loss may have added its part
            self._used.add(index)
        if self._armed:
            self._ready.add(index)
            if len(self._ready) == len(self._weights):
                heartbeat.waiting = self._ranks > 1  # backward ends by waiting for the all-reduce

    def forward(self, run: Callable[[], T]) -> T:
        """`run` a forward pass whose backward pass starts the all-reduce."""

        def working() -> T:
            heartbeat.waiting = False
            return run()

        heartbeat.waiting = self._ranks > 1  # DDP agrees on its buckets before the second pass
        result: T = self._ddp(working)
        self._armed = True
        return result

    def complete(self, failed: bool) -> None:
        """Finish the all-reduce. If this rank `failed`, its gradients do not matter, and it needs the memory."""
        missing = [weight for i, weight in enumerate(self._weights) if i not in self._ready]
        if failed:
            for weight in missing:
                weight.grad = None
        self._completing = True
        if missing:
            reach = partial(_Reach.apply, self._sparse, *missing)
            end = reach() if self._armed else self.forward(reach)
            with heartbeat.wait():
                end.backward()
        heartbeat.waiting = False

    def used(self) -> frozenset[int]:
        """The indices of the weights that this rank gave a gradient."""
        return frozenset(self._used)

    def drop_unused(self, used_by_rank: Sequence[frozenset[int]]) -> None:
        """Drop DDP's zeros for weights that no rank used: on one device they have no gradient, and so no decay."""
        if len(self._used) < len(self._weights):
            for index in set(range(len(self._weights))).difference(*used_by_rank):
                self._weights[index].grad = None

    def close(self) -> None:
        """Remove the hooks and the DDP wrapper."""
        for hook in self._hooks:
            hook.remove()
        del self._ddp
