"""A model's units: one for each repeated block, and one for the rest."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from balanced.core.devices import synchronize
from balanced.memory.blocks import repeated_blocks
from balanced.strategies.fsdp.coordinator import Coordinator
from balanced.strategies.fsdp.shards import ShardedWeights
from balanced.strategies.fsdp.unit import Slot, Unit
from balanced.utils import torch_internals

T = TypeVar("T")
_HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}


class _Root(nn.Module):
    """`fully_shard` wants one module around all units, whose `forward` is the whole pass: here the task's call."""

    def __init__(self, units: list[Unit]) -> None:
        super().__init__()
        self.units = nn.ModuleList(units)

    def forward(self, run: Callable[[], None]) -> None:
        run()


class Units:
    """Shards a model by its blocks. A weight that is tied across blocks, or in none, belongs to the rest."""

    def __init__(self, model: nn.Module, weights: ShardedWeights, coordinator: Coordinator, precision: str) -> None:
        self._model, self._weights, self._coordinator = model, weights, coordinator
        self._half = _HALF.get(precision)
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, weights.device.type)  # type: ignore[arg-type]
        self._build()

    def _build(self) -> None:
        """The shards are on the host before, and on the device after. No weight is ever whole there."""
        weights, blocks = self._weights, list(repeated_blocks(self._model).values())
        slots, homes = self._places(blocks)
        names: dict[int, list[str]] = defaultdict(list, {0: []})
        for name, weight in weights.sharded.items():
            names[max(homes[id(weight)]) if len(homes[id(weight)]) == 1 else 0].append(name)
        self._blocks = [blocks[home - 1] for home in sorted(names) if home]
        policy = MixedPrecisionPolicy(self._half, self._half and torch.float32, cast_forward_inputs=False)
        self._units = []
        for home, own in sorted(names.items()):
            unit: Any = Unit(own, [slots[id(weights.sharded[name])] for name in own], weights, self._half)
            fully_shard(unit, mesh=self._mesh, reshard_after_forward=home > 0, mp_policy=policy)
            unit.set_gradient_divide_factor(1.0)  # the sum is divided once, by the batch's count
            unit.set_force_sum_reduction_for_comms(True)
            self._units.append(unit.to_empty(device=weights.device))
        self._root = _Root(self._units)
        fully_shard(self._root, mesh=self._mesh)
        self._root(lambda: None)  # `fully_shard` settles its shards' memory in its first call
        for unit in self._units:
            unit.fill()
        self._coordinator.take_over(self._units)
        self._flags, self._modules = self._trained(), list(self._model.modules())

    def _places(self, blocks: list[nn.Module]) -> tuple[dict[int, list[Slot]], dict[int, set[int]]]:
        """By a weight's id: where modules hold it, and the blocks that it is in, from 1. Outside all blocks is 0."""
        numbers = {id(block): number for number, block in enumerate(blocks, 1)}
        slots, homes = defaultdict[int, list[Slot]](list), defaultdict[int, set[int]](set)

        def visit(module: nn.Module, home: int) -> None:
            home, parameters = numbers.get(id(module), home), torch_internals.own_parameters(module)
            for key, weight in parameters.items():
                slots[id(weight)].append((parameters, key))
                homes[id(weight)].add(home)
            for child in module.children():
                visit(child, home)

        visit(self._model, 0)
        return slots, homes

    def _trained(self) -> list[bool]:
        return [weight.requires_grad for weight in self._weights.sharded.values()]

    def follow_edits(self, modules_too: bool) -> None:
        """Take in weights that were frozen or unfrozen, and perhaps modules that were added."""
        if self._trained() != self._flags or (modules_too and list(self._model.modules()) != self._modules):
            self.rebuild()

    def rebuild(self) -> None:
        """Start anew from the shards, with no gradients. An error leaves `fully_shard` in the middle of a pass."""
        synchronize([self._weights.device])
        for weight in self._weights.sharded.values():
            weight.grad, weight.data = None, weight.data.cpu()
        self._coordinator.take_over(())
        del self._units, self._root
        gc.collect()
        self._build()

    @contextmanager
    def lending(self, audit: bool) -> Iterator[None]:
        """Around a pass, forward and backward: each block gathers its weights when it is called."""
        with ExitStack() as stack:
            for unit in self._units:
                stack.enter_context(unit.lending(audit))
            for block, unit in zip(self._blocks, self._units[1:], strict=True):
                stack.enter_context(torch_internals.around_calls(block, unit.run))  # outside any recomputation
            yield

    def run(self, task: Callable[[], T]) -> T:
        """The forward pass. The weights outside the blocks are gathered until the end of the backward pass."""
        results: list[T] = []
        self._root(lambda: results.append(self._units[0].run(task)))
        return results.pop()

    def move_gradients(self) -> None:
        """Hand the summed gradients to the model's parameters."""
        for unit in self._units:
            unit.move_gradients()
