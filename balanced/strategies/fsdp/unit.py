"""The weights that are gathered together, in a module of their own under `fully_shard`.

The user's modules are not given to `fully_shard`, so they keep their classes, hooks and parameters. For the length of
a pass, they are lent whatever `fully_shard` puts in the unit.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from balanced.memory.chunked_loss.heads import ChunkedLoss
from balanced.memory.sharding import most_rows
from balanced.strategies.fsdp.placeholder import Placeholder, WholeWeight, as_placeholder
from balanced.strategies.fsdp.shards import ShardedWeights, own_rows
from balanced.utils import pytree, torch_internals
from balanced.utils.errors import RunError

T = TypeVar("T")
Slot = tuple[dict[str, Any], str]  # a module's dict of parameters, and a key in it
_INSTEAD = "Use parallel=balanced or parallel=ddp."


class _Exit(torch.autograd.Function):
    """The identity on a unit's output, which also makes it depend on the unit's `anchor`.

    `fully_shard` gathers for the backward pass when an output's gradient arrives, and reduces when its inputs' leave.
    Autograd runs later nodes first, so these two come before and after all of the unit's own nodes, whatever the
    block's arguments are and whatever is done to its outputs in place.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, output: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None]:
        _refuse_second_order()
        return None, grad


def _refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise RunError(f"parallel=fsdp cannot take a gradient with create_graph=True through a block. {_INSTEAD}")


def _reach(reached: set[int], index: int, weight: Tensor) -> None:
    """A weight's hook. It must not refer to the unit, as Python cannot collect a cycle that goes through it."""
    if weight.grad is not None:
        reached.add(index)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().flatten().view(torch.uint8)


class Unit(nn.Module):
    """The sharded weights of one block, or those of the rest of the model. `half` is the dtype to gather them in."""

    def __init__(
        self, names: Sequence[str], slots: Sequence[list[Slot]], weights: ShardedWeights, half: torch.dtype | None
    ) -> None:
        super().__init__()
        self.names, self._slots, self._world = names, slots, weights.world
        self._own, self._shapes = [weights.sharded[name] for name in names], [weights.shapes[name] for name in names]
        self._dtypes = [half or weight.dtype for weight in self._own]
        self._sizes = [most_rows(shape, self._world.size) * shape[1:].numel() for shape in self._shapes]  # padded
        self.reduce_dtype = torch.float32 if half else next((w.dtype for w in self._own if w.requires_grad), None)
        self._anchor = torch.zeros((), device=weights.device, requires_grad=True)
        self._shards: list[DTensor] = []
        self._rows: list[Tensor] = []  # their memory, as plain tensors
        self._wholes: list[WholeWeight] = []
        self._gathered: dict[int, tuple[Tensor, Tensor]] = {}  # each with the memory that `fully_shard` fills
        self._copies: list[tuple[int, Tensor, int]] = []  # given out by placeholders, with their versions
        self._lending = self._running = self._audit = False
        self._first_node: Any = None  # of the running call, if it records gradients
        self._reached: set[int] = set()  # the weights that have got a gradient
        for index, (weight, shape) in enumerate(zip(self._own, self._shapes, strict=True)):
            like = self._anchor.new_empty((), dtype=self._dtypes[index]).expand(shape)
            fetch = partial(self._fetch, index)
            refusals = partial(self._refuse_write, index), partial(self._refuse_gradient, index)
            self._wholes.append(WholeWeight(nn.Parameter(like, weight.requires_grad), fetch, *refusals))
            on_meta = torch.empty(shape, dtype=weight.dtype, device="meta")
            self.register_parameter(str(index), nn.Parameter(on_meta, weight.requires_grad))

    @torch.no_grad()
    def fill(self) -> None:
        """Copy the model's shards into `fully_shard`'s, which the model's parameters share from then on."""
        self._shards = list(torch_internals.own_parameters(self).values())
        self._rows = [shard.to_local().detach() for shard in self._shards]
        for weight, rows in zip(self._own, self._rows, strict=True):
            weight.data = rows.copy_(weight.data)

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` sets each parameter to its gathered form or to its shard, and the model follows."""
        super().__setattr__(name, value)
        if name.isdecimal() and self._lending:
            index = int(name)
            self._lend(index, self._own[index] if isinstance(value, DTensor) else self._note(index, value))

    @contextmanager
    def lending(self, audit: bool) -> Iterator[None]:
        """Around a pass. An `audit` compares values, to find the writes to a weight that leave no other trace."""
        self._lending, self._audit = True, audit
        self._reached.clear()
        try:
            with ExitStack() as stack:
                for weight, whole in zip(self._own, self._wholes, strict=True):
                    stack.enter_context(as_placeholder(weight, whole))
                yield
            self.reshard()  # type: ignore[operator]  # after a pass with no backward half
            self._check_uses()
        finally:
            self._lending = False
            self._copies.clear()
            for index, weight in enumerate(self._own):
                self._lend(index, weight)

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `function` with the weights gathered, and have them gathered again for its backward pass."""
        if self._running:
            return function(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # the gathered parameters outlast this call, and may be trained later
            with torch.inference_mode(False), torch.no_grad():
                return self.run(torch.inference_mode()(lambda: function(*args, **kwargs)))
        results: list[T] = []

        def call(anchor: Tensor) -> tuple[Tensor, ...]:
            gathered = [weight for weight, _ in self._gathered.values()]
            versions = torch_internals.versions(gathered)
            self._first_node = anchor.grad_fn
            if self._first_node is not None:  # or a reentrant checkpoint's call after this one's backward gets no sum
                self._first_node.register_hook(lambda *_: torch_internals.end_sharded_backward(self))
            result = self._watched(function(*args, **kwargs))
            self._check_writes(versions, torch_internals.versions(gathered))
            exits = self._exits(anchor, result)
            results.append(pytree.map_tensors(lambda t: exits.get(id(t), t), result) if exits else result)
            return tuple(exits.values())

        sharded: Any = self
        self._running = True
        sharded.set_reshard_after_backward(False)  # a backward pass inside the call, as in FGSM, must leave the weights
        try:
            self(call, self._anchor)
        finally:
            sharded.set_reshard_after_backward(True)
            self._running, self._first_node = False, None
        return results.pop()

    def run_module(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """`run` the block or a layer of it, with no chunked loss inside: that would read a weight after it is freed."""
        unchunked: Callable[[nn.Module], T] = ChunkedLoss(lambda _: call(*args, **kwargs), enabled=False)
        return self.run(unchunked, self)

    def run_layer(self, call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a layer inside the block. A hook or an attribute may carry its result past the block's outputs."""
        if not self._running and torch_internals.in_backward():  # a checkpoint is running it again
            torch_internals.begin_sharded_backward(self)
        elif not self._running:  # so that it saves the gathered weights, as it does when a checkpoint runs it again
            return self.run_module(call, *args, **kwargs)
        return self._watched(call(*args, **kwargs))

    def forward(self, call: Callable[[Tensor], T], anchor: Tensor) -> T:
        return call(anchor)

    def take_reached(self) -> int:
        """A bit for each weight that has got a gradient since the last call."""
        bits = sum(1 << index for index in self._reached)
        self._reached.clear()
        return bits

    def padded_size(self, bits: int) -> int:
        """The elements of one rank in a reduce-scatter of these weights' gradients."""
        return sum(size for index, size in enumerate(self._sizes) if bits >> index & 1)

    def shard_bytes(self) -> Tensor:
        """This rank's part of the all-gather, as `fully_shard` lays it out: the padded shards, one after another."""
        sizes = [size * dtype.itemsize for size, dtype in zip(self._sizes, self._dtypes, strict=True)]
        flat = self._anchor.new_zeros(sum(sizes), dtype=torch.uint8)
        for part, rows, dtype in zip(flat.split(sizes), self._rows, self._dtypes, strict=True):
            part[: rows.numel() * dtype.itemsize] = _bytes(rows.to(dtype))
        return flat

    def add_gradients(self, bits: int, flat: Tensor) -> None:
        """Add this rank's part of a reduce-scatter that only other ranks had gradients for."""
        chosen = [index for index in range(len(self.names)) if bits >> index & 1]
        for index, padded in zip(chosen, flat.split([self._sizes[index] for index in chosen]), strict=True):
            rows, shard = self._rows[index], self._shards[index]
            part = padded[: rows.numel()].view(rows.shape).to(rows.dtype)
            if isinstance(shard.grad, DTensor):
                shard.grad.to_local().add_(part)
            else:
                form: dict[str, Any] = {"shape": shard.shape, "stride": shard.stride()}
                shard.grad = DTensor.from_local(part, shard.device_mesh, shard.placements, **form)

    @torch.no_grad()
    def move_gradients(self) -> None:
        """Hand the summed gradients to the model's parameters."""
        for weight, shard in zip(self._own, self._shards, strict=True):
            weight.grad, shard.grad = shard.grad.to_local() if isinstance(shard.grad, DTensor) else None, None

    def _lend(self, index: int, tensor: Tensor) -> None:
        for parameters, key in self._slots[index]:
            parameters[key] = tensor

    def _note(self, index: int, weight: Tensor) -> Tensor:
        """`fully_shard` keeps one gathered parameter for each weight, and frees and refills its memory."""
        if index not in self._gathered:
            self._gathered[index] = weight, weight.data
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(partial(_reach, self._reached, index))
        return weight

    def _watched(self, result: T) -> T:
        """Have the weights gathered before backward goes through `result`, also where it does not come by an exit."""
        if self._first_node is not None:
            for tensor in pytree.tensors(result):
                node = tensor.grad_fn if type(tensor) is Tensor else None
                if node is not None and torch_internals.made_after(node, self._first_node):
                    node.register_prehook(self._before_node)
        return result

    def _before_node(self, grads: Any) -> None:
        _refuse_second_order()
        torch_internals.begin_sharded_backward(self)

    def _exits(self, anchor: Tensor, result: Any) -> dict[int, Tensor]:
        """What replaces the tensors in `result`, by their ids. A view of a weight must outlive the weight's memory."""
        memory, exits = {weight.untyped_storage().data_ptr() for weight, _ in self._gathered.values()}, {}
        for tensor in pytree.tensors(result):
            plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            output = tensor.clone() if plain and tensor.untyped_storage().data_ptr() in memory else tensor
            if torch.is_grad_enabled() and not isinstance(output, Placeholder) and output.requires_grad:
                output = _Exit.apply(anchor, output)
            if output is not tensor:
                exits[id(tensor)] = output
        return exits

    def _fetch(self, index: int) -> Tensor:
        parameters, key = self._slots[index][0]
        was_sharded = parameters[key] is self._own[index]
        copy = self.run(lambda: self._gathered[index][0].clone())
        if was_sharded:  # or a later use would pass by this unit's exits
            self.reshard()  # type: ignore[operator]
        if self._audit:
            self._copies.append((index, copy.detach(), torch_internals.versions([copy])[0]))
        return copy

    def _check_writes(self, before: Sequence[int], after: Sequence[int]) -> None:
        for (index, (weight, memory)), old, new in zip(self._gathered.items(), before, after, strict=True):
            moved = weight.data_ptr() != memory.data_ptr()  # as by `weight.data = ...`
            if old != new or weight.dtype != memory.dtype or ((moved or self._audit) and self._differs(index, weight)):
                self._refuse_write(index)
            if moved:
                weight.data = memory

    def _check_uses(self) -> None:
        for index, copy, version in self._copies:
            if torch_internals.versions([copy]) != [version] or self._differs(index, copy):
                self._refuse_write(index)
        for index, (weight, _) in self._gathered.items():
            if weight.grad is not None:
                raise RunError(
                    f"parallel=fsdp cannot sum the gradient of model.{self.names[index]}, which came after its block's "
                    f"backward pass had ended. Give any checkpoint around it use_reentrant=False. Or: {_INSTEAD}"
                )
        for name, weight in zip(self.names, self._own, strict=True):
            if weight.grad is not None:
                raise RunError(
                    f"parallel=fsdp cannot gather model.{name} where it is used, as an autograd.Function outside its "
                    f"block is given it. Give that weight.clone(). Or: {_INSTEAD}"
                )

    def _differs(self, index: int, whole: Tensor) -> bool:
        own = self._rows[index].to(whole.dtype)
        return not torch.equal(_bytes(own_rows(whole.detach(), self._world)), _bytes(own))

    def _refuse_gradient(self, index: int) -> None:
        raise RunError(
            f"parallel=fsdp cannot take a gradient with respect to model.{self.names[index]} inside a pass, as that "
            f"weight is sharded there. {_INSTEAD}"
        )

    def _refuse_write(self, index: int) -> None:
        raise RunError(
            f"The forward pass writes to model.{self.names[index]}, and under parallel=fsdp it has only a copy of that "
            f"weight, so the write would be lost. Make it in a callback's on_step. Or: {_INSTEAD}"
        )
