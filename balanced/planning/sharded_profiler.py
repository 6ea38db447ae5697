"""Measuring one rank of `fsdp` in one process, on a device that need not hold the model.

Blocks of one form share the weights of the first, and a block's gradients are dropped as soon as they are complete.
So the passes hold the real activations and little else. What `fully_shard` would hold beside them is worked out.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from balanced.memory.optimizer_cost import StateCost, measure_state
from balanced.memory.sharding import first_shard, groups, most_rows, sharded_weights
from balanced.optim.update import HALF_DTYPES
from balanced.planning.loss_cost import LossCost
from balanced.planning.profiler import Costs, MemoryProfiler, Workload
from balanced.planning.timeline import Timeline
from balanced.utils import pytree, torch_internals
from balanced.utils.heartbeat import heartbeat
from balanced.whole_batch.loss import WholeBatchLoss

_REST = ""  # the unit of the weights that are in no block, or in several


@dataclass
class _Pass:
    """What `fully_shard` holds at one moment of a pass, in bytes, beside the shards of the weights."""

    rest: int = 0  # gathered for the whole pass
    block: int = 0  # gathered for the block that is running
    all_gather: int = 0  # a buffer: in forward the last one's, and in backward the next block's
    reduce_scatter: int = 0  # the last one's input
    grads: int = 0  # their shards
    in_backward: int | None = None  # the call of a block, by its place in the pass
    reduced: set[int] = field(default_factory=set)

    @property
    def total(self) -> int:
        return self.rest + self.block + self.all_gather + self.reduce_scatter + self.grads


class ShardedProfiler(MemoryProfiler):
    """A `MemoryProfiler` whose costs are those of a rank that holds a shard of each matrix."""

    def __init__(self, workload: Workload, device: torch.device, allocator: bool, most: int, ranks: int) -> None:
        self._ranks, self._half, model = ranks, HALF_DTYPES.get(workload.precision), workload.module
        paths, sharded = {module: path for path, module in model.named_modules()}, sharded_weights(model)
        found = groups(model, {name: weight.numel() for name, weight in sharded.items()})
        units = {_REST if module is None else paths[module]: names for module, names in found}
        self._forms: dict[Tensor, Any] = {
            sharded[name]: (name.removeprefix(unit), sharded[name].shape, sharded[name].dtype)
            for unit, names in units.items()
            for name in names
        }
        self._shared: dict[Any, Tensor] = {}
        super().__init__(workload, device, allocator, most)

        copy = self._replica.modules[0]
        self._units: dict[str, list[Tensor]] = {u: list(map(copy.get_parameter, names)) for u, names in units.items()}
        for block in units.keys() - {_REST}:
            copy.get_submodule(block).register_forward_pre_hook(partial(self._enter, block))
            copy.get_submodule(block).register_forward_hook(partial(self._leave, block))
        self._order: list[str] = []  # the block of each call
        self._running: dict[str, int] = {}  # each block's last call
        self._now = _Pass()
        self._timeline: Timeline | None = None
        self._shard_grads = 0

    def _copy(self, weight: Tensor) -> Tensor:
        if (form := self._forms.get(weight)) is None:
            return super()._copy(weight)
        if form not in self._shared:
            self._shared[form] = weight.detach().to(self._half or weight.dtype).to(self._device)
        return self._shared[form]

    def _shards(self) -> list[nn.Parameter]:
        """The first rank's weights, on the host."""
        weights = self._work.module.parameters()
        cut = {w: first_shard(w, self._ranks) if w in self._forms else w for w in weights}
        return [nn.Parameter(part.detach(), weight.requires_grad) for weight, part in cut.items()]

    def _padded(self, weight: Tensor) -> int:
        """Its elements, with those that make all shards as large as the first."""
        return self._ranks * most_rows(weight.shape, self._ranks) * weight.shape[1:].numel()

    def _state(self) -> StateCost:
        return replace(measure_state(self._work.make_optimizer(self._shards()), (), self._device), forms=())

    def _gathered_bytes(self, unit: str) -> int:
        return sum(self._padded(weight) * weight.itemsize for weight in self._units[unit])

    def _reduced_bytes(self, weights: list[Tensor]) -> int:
        return sum(self._padded(weight) * (4 if self._half else weight.itemsize) for weight in weights)

    def _hold(self, more: int = 0, **sizes: Any) -> None:
        """Change what is held from now on, and record this moment, at which it is `more`."""
        vars(self._now).update(sizes)
        if self._timeline is not None:
            self._timeline.unseen = self._now.total
            self._timeline.mark("fsdp", more)

    def _begin(self, grads: int) -> None:
        self._now, self._order, rest = _Pass(grads=grads), [], self._gathered_bytes(_REST)
        self._timeline = next((mode for mode in torch_internals.dispatch_modes() if isinstance(mode, Timeline)), None)
        self._hold(rest=rest, all_gather=rest)

    def _enter(self, block: str, _: nn.Module, args: Any) -> None:
        self._hold(more=(size := self._gathered_bytes(block)))  # the last buffer goes once this one is filled
        self._hold(block=size, all_gather=size)
        call = self._running[block] = len(self._order)
        self._order.append(block)
        if first := [each for each in pytree.tensors(args)[:1] if each.grad_fn is not None]:
            first[0].register_hook(lambda _: self._end_backward(call) if self._now.in_backward == call else None)

    def _leave(self, block: str, _: nn.Module, args: Any, output: Any) -> None:
        self._hold(block=0)
        call = self._running[block]
        for tensor in pytree.tensors(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda _: self._backward(call))

    def _backward(self, call: int) -> None:
        if call == self._now.in_backward or call in self._now.reduced:
            return
        if self._now.in_backward is not None:
            self._end_backward(self._now.in_backward)
        size = self._gathered_bytes(self._order[call])
        self._hold(block=size, all_gather=size, in_backward=call)
        self._hold(all_gather=self._gathered_bytes(self._order[call - 1]) if call else 0)

    def _end_backward(self, call: int) -> None:
        """A block that is called twice has its gradients only after the backward pass of its first call."""
        self._now.reduced.add(call)
        self._reduce(self._order[call])

    def _reduce(self, unit: str) -> None:
        """The unit's gradients are copied into one buffer, of which this rank gets its part."""
        reached = [weight for weight in self._units[unit] if weight.grad is not None]
        size = self._reduced_bytes(reached)
        self._hold(block=0, reduce_scatter=size, in_backward=None)
        for weight in reached:
            weight.grad = None
        last = sum(weight.nbytes for weight in reached[-1:])  # torch holds this gradient until the sum is done
        self._hold(more=(shard := size // self._ranks) + last)
        self._hold(grads=self._now.grads + shard * self._fresh)

    def _train(self, batch: Any) -> None:
        heartbeat.beat("planning")
        replica = self._replica
        self._begin(0 if self._fresh else self._shard_grads)
        replica.train(pytree.map_tensors(self._stream.load, batch), self._sync, [2], cache_casts=False)
        for weight, grad in zip(replica.weights, replica.grads, strict=True):
            weight.grad = grad
        grad, replica.grads = None, []
        for call in reversed(range(len(self._order))):
            if call not in self._now.reduced:
                self._end_backward(call)
        self._hold(rest=0, all_gather=0)
        self._reduce(_REST)
        replica.grads, self._shard_grads = [weight.grad for weight in replica.weights], self._now.grads
        replica.modules[0].zero_grad()

    def _evaluate(self, batch: Any) -> None:
        self._begin(0)
        super()._evaluate(batch)

    def _loss_cost(self, task: WholeBatchLoss) -> LossCost:
        """With the unit that is gathered for the loss. `serving` covers the buffer that it arrives in."""
        cost, replica = super()._loss_cost(task), self._replica
        reached = {id(weight) for weight, grad in zip(replica.weights, replica.grads, strict=True) if grad is not None}
        used = [unit for unit, weights in self._units.items() if reached & set(map(id, weights))]
        return replace(cost, gathered=max(map(self._gathered_bytes, used), default=0))

    def costs(self, gathered_share: int = 0) -> Costs:
        costs, buffers = super().costs(), sum(buffer.nbytes for buffer in self._work.module.buffers())
        largest = max(self._reduced_bytes([w for w in unit if w.requires_grad]) for unit in self._units.values())
        return replace(
            costs,
            weights=sum(shard.nbytes for shard in self._shards()) + buffers,
            grads=costs.grads + self._shard_grads,
            serving=largest + largest // self._ranks,
        )
