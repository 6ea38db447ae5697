"""A rank's rows of the weights and of the optimizer's state, and how they are put together on the host."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from balanced.comm.world import World
from balanced.core.weights import Weights
from balanced.memory.blocks import keep_size
from balanced.memory.sharding import most_rows, sharded_weights
from balanced.utils import pytree
from balanced.utils.errors import RunError

log = logging.getLogger("balanced")


def own_rows(whole: Tensor, world: World) -> Tensor:
    """This rank's rows, as a view. There may be none."""
    rows = most_rows(whole.shape, world.size)
    return whole[world.rank * rows : (world.rank + 1) * rows]


class ShardedWeights(Weights):
    """A model whose parameters hold this rank's rows. Whole tensors are put together on the host, one at a time."""

    def __init__(self, model: nn.Module, world: World, device: torch.device) -> None:
        self._model, self.world, self.device = model, world, device
        self.sharded = sharded_weights(model)
        self.shapes = {name: weight.shape for name, weight in self.sharded.items()}
        self._names = {id(weight): name for name, weight in self.sharded.items()}
        self.replicated = [weight for weight in model.parameters() if id(weight) not in self._names]
        for weight in self.sharded.values():
            keep_size(weight)
            weight.data = own_rows(weight.data, world)
        self._said = False

    def own_part(self, name: str, whole: Tensor) -> Tensor:
        return own_rows(whole, self.world) if name in self.sharded else whole

    @contextmanager
    def collected(self, also: Mapping[str, Tensor] | None = None) -> Iterator[None]:
        named = [*self.sharded.items(), *(item for item in (also or {}).items() if item[0] in self.sharded)]
        parts = [tensor.data for _, tensor in named]
        try:
            for name, tensor in named:
                tensor.data = self._joined(name, tensor.data, 0)
            yield
        finally:
            for (_, tensor), part in zip(named, parts, strict=True):
                tensor.data = part

    @contextmanager
    def on_request(self, alone: bool = False) -> Iterator[Callable[[], None]]:
        if alone and self.world.size > 1:
            yield _refuse
            return
        parts, asking = {name: weight.data for name, weight in self.sharded.items()}, list[bool]()

        def agree(asks: bool) -> None:
            """Each rank comes here once: when it first asks, or else at the end of the block."""
            if not asking:
                asking.extend(self.world.gather(asks))
                for rank in (rank for rank, theirs in enumerate(asking) if theirs):
                    self._lend(parts, rank)

        yield partial(agree, True)
        agree(False)
        if any(asking):
            self._take_back(parts, from_rank0=asking[0])

    def follow_optimizer(self, optimizer: Optimizer) -> None:
        """Make its state dict the unsharded one: every rank must ask for it, and rank 0 gets it."""
        optimizer.register_state_dict_post_hook(self._collect_state)
        optimizer.register_load_state_dict_pre_hook(self._cut_state)

    def place_whole_tensors(self, device: torch.device) -> None:
        """Move the buffers and the weights that are not sharded. They stay the same objects."""
        for tensor in (*self.replicated, *self._model.buffers()):
            tensor.data = tensor.data.to(device, copy=True)
        for module in self._model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()

    def _joined(self, name: str, part: Tensor, rank: int) -> Tensor:
        """The whole tensor on the host of `rank`. The other ranks get their `part` back."""
        shape = self.shapes[name]
        padded = torch.zeros(most_rows(shape, self.world.size), *shape[1:], dtype=part.dtype)
        padded[: len(part)] = part
        joined = self.world.concatenate(padded, rank)
        if joined is None:
            return part
        return joined if joined.shape == shape else joined[: shape[0]].clone()  # torch.save would store the padding

    def _lend(self, parts: Mapping[str, Tensor], rank: int) -> None:
        if not self._said:
            self._said = True
            log.info("A callback uses run.model: for each of its calls, parallel=fsdp collects the model on the host.")
        for name, part in parts.items():
            whole = self._joined(name, part, rank)
            if rank == self.world.rank:
                self.sharded[name].data = whole
        if rank == self.world.rank:
            self.place_whole_tensors(torch.device("cpu"))

    def _take_back(self, parts: Mapping[str, Tensor], from_rank0: bool) -> None:
        for name, part in parts.items():
            weight, shape = self.sharded[name], self.shapes[name]
            if from_rank0:
                padded = torch.zeros(most_rows(shape, self.world.size), *shape[1:], dtype=part.dtype)
                whole = padded.new_zeros(len(padded) * self.world.size, *shape[1:]) if self.world.rank == 0 else None
                if whole is not None:
                    whole[: shape[0]] = weight.data
                self.world.scatter(whole, padded)
                part.copy_(padded[: len(part)])
            weight.data = part
        self.place_whole_tensors(self.device)

    def _map_state(
        self, optimizer: Optimizer, saved: dict[str, Any], change: Callable[[str, Tensor], Tensor]
    ) -> dict[str, Any]:
        """`saved`, with `change` applied to the tensors that have an entry for each element of a sharded weight."""
        names = {
            key: self._names.get(id(weight))
            for stored, group in zip(saved["param_groups"], optimizer.param_groups, strict=True)
            for key, weight in zip(stored["params"], group["params"], strict=True)
        }

        def changed(name: str | None, tensor: Tensor) -> Tensor:
            return change(name, tensor) if name is not None and tensor.dim() else tensor

        keys = [key for key in names if key in saved["state"]]  # in one order on all ranks
        return saved | {"state": {k: pytree.map_tensors(partial(changed, names[k]), saved["state"][k]) for k in keys}}

    def _collect_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        whole = self._map_state(optimizer, saved, partial(self._joined, rank=0))
        return whole if self.world.rank == 0 else whole | {"state": {}}

    def _cut_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """As copies, which do not keep the checkpoint in memory."""
        own = self._map_state(optimizer, saved, self.own_part)
        return own | {"state": pytree.map_tensors(torch.clone, own["state"])}


def _refuse() -> None:
    raise RunError("run.model is not there after an error under parallel=fsdp: other ranks hold most of its weights.")
