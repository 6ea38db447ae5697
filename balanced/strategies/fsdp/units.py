"""A model's units: one for each repeated block, and one for the rest."""

import gc
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from balanced.core.devices import synchronize
from balanced.memory.oom_retry import cannot_fit
from balanced.memory.sharding import groups
from balanced.optim.update import HALF_DTYPES
from balanced.strategies.fsdp.coordinator import Coordinator, LostStepError
from balanced.strategies.fsdp.shards import ShardedWeights
from balanced.strategies.fsdp.unit import Slot, Unit
from balanced.utils import torch_internals

T = TypeVar("T")


class _Root(nn.Module):
    """`fully_shard` wants one module around all units, whose `forward` is the whole pass: here the task's call."""

    def __init__(self, units: list[Unit]) -> None:
        super().__init__()
        self.units = nn.ModuleList(units)

    def forward(self, run: Callable[[], None]) -> None:
        run()


class Units:
    """Puts a model's weights under `fully_shard`, and runs its passes."""

    def __init__(self, model: nn.Module, weights: ShardedWeights, coordinator: Coordinator, precision: str) -> None:
        self._model, self._weights, self._coordinator = model, weights, coordinator
        self._half = HALF_DTYPES.get(precision)
        self._mesh = DeviceMesh.from_group(dist.group.WORLD, weights.device.type)  # type: ignore[arg-type]
        self._passes: Counter[tuple[str, bool]] = Counter()
        self._build()

    def _build(self) -> None:
        """The shards are on the host before, and on the device after. No weight is ever whole there."""
        weights, slots = self._weights, self._slots()
        self._groups = groups(self._model, {name: shape.numel() for name, shape in weights.shapes.items()})
        policy = MixedPrecisionPolicy(self._half, self._half and torch.float32, cast_forward_inputs=False)
        self._units = []
        for block, own in self._groups:
            unit: Any = Unit(own, [slots[id(weights.sharded[name])] for name in own], weights, self._half)
            fully_shard(unit, mesh=self._mesh, reshard_after_forward=block is not None, mp_policy=policy)
            unit.set_gradient_divide_factor(1.0)  # the sum is divided once, by the batch's count
            unit.set_force_sum_reduction_for_comms(True)
            self._units.append(unit.to_empty(device=weights.device))
        self._layers = [
            (layer, unit)
            for (block, names), unit in zip(self._groups[1:], self._units[1:], strict=True)
            for layer in _layers_with(block, {id(weights.sharded[name]) for name in names})
        ]
        self._root = _Root(self._units)
        fully_shard(self._root, mesh=self._mesh)
        self._root(lambda: None)  # `fully_shard` settles its shards' memory in its first call
        for unit in self._units:
            unit.fill()
        self._coordinator.take_over(self._units)
        self._flags, self._modules = self._trained(), list(self._model.modules())

    def _slots(self) -> dict[int, list[Slot]]:
        """Where the modules hold each weight, by its id."""
        slots = defaultdict(list)
        for parameters in map(torch_internals.own_parameters, self._model.modules()):
            for key, weight in parameters.items():
                slots[id(weight)].append((parameters, key))
        return slots

    def describe(self) -> str:
        """What a rank gathers, for the log."""
        weights = self._weights
        rest, *blocks = (sum(weights.shapes[name].numel() for name in names) for _, names in self._groups)
        whole = rest + sum(weight.numel() for weight in weights.replicated)
        share = f"{whole / (whole + sum(blocks)):.0%} of the weights"
        if not blocks:
            return "The model has no repeated blocks and no large layers, so each rank gathers all of it in a pass."
        gathered = f"{len(blocks)} blocks, one at a time" if len(blocks) > 1 else "one block while it runs"
        return f"Each rank gathers {gathered}, and holds the other {share} for a whole pass."

    def _trained(self) -> list[bool]:
        return [weight.requires_grad for weight in self._weights.sharded.values()]

    def follow_edits(self, modules_too: bool) -> None:
        """Take in weights that were frozen or unfrozen, and perhaps modules that were added."""
        if self._trained() != self._flags or (modules_too and list(self._model.modules()) != self._modules):
            self._rebuild()

    def rebuild_after(self, error: BaseException, recover: bool) -> None:
        """Start anew, as an error leaves `fully_shard` mid-pass. `recover` says whether an OOM is retried."""
        traceback.clear_frames(error.__traceback__)  # they hold the activations
        if recover and isinstance(error, torch.OutOfMemoryError):
            error.__traceback__ = None  # a cleared frame keeps its closure, and so the old units
        self._rebuild()

    def _rebuild(self) -> None:
        """Start anew from the shards, with no gradients."""
        synchronize([self._weights.device])
        for weight in self._weights.sharded.values():
            weight.grad, weight.data = None, weight.data.cpu()
        self._coordinator.take_over(())
        del self._units, self._root, self._layers
        gc.collect()
        try:
            self._build()
        except torch.OutOfMemoryError:
            raise LostStepError(cannot_fit([self._weights.device], "for its shards of the weights")) from None

    @contextmanager
    def lending(self, kind: str = "") -> Iterator[None]:
        """Around a pass: each block gathers its weights when it is called. It audits passes 1, 2, 4... of a kind."""
        self._passes[key := (kind, torch.is_grad_enabled())] += 1
        audit = self._passes[key].bit_count() == 1
        with ExitStack() as stack:
            for unit in self._units:
                stack.enter_context(unit.lending(audit))
            for (block, _), unit in zip(self._groups, self._units, strict=True):
                if block is not None:  # around its hooks and any recomputation
                    stack.enter_context(torch_internals.around_calls(block, unit.run_module))
            for layer, unit in self._layers:
                stack.enter_context(torch_internals.around_calls(layer, unit.run_layer))
            yield

    def run(self, task: Callable[[], T], gather: bool = True) -> T:
        """The forward pass. It gathers the weights outside the blocks for the whole pass, or else at each use."""
        results: list[T] = []
        self._root(lambda: results.append(self._units[0].run(task) if gather else task()))
        return results.pop()

    def move_gradients(self) -> None:
        """Hand the summed gradients to the model's parameters."""
        for unit in self._units:
            unit.move_gradients()


def _layers_with(block: Any, weights: set[int]) -> list[nn.Module]:
    """The modules inside `block` that hold any of these weights themselves."""
    return [inner for inner in list(block.modules())[1:] if weights & set(map(id, inner.parameters(recurse=False)))]
