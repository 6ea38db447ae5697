"""`trainer.ema`: an exponential moving average of the weights, which is evaluated and saved."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from balanced.base_strategy import Strategy
from balanced.memory.meters import Meter
from balanced.memory.sharding import first_shard, sharded_weights
from balanced.replication.sync_batchnorm.layers import norm_layers
from balanced.training.callbacks.base import Callback, Run
from balanced.utils.capabilities import Capabilities
from balanced.utils.errors import SettingError

NAME = "trainer.ema"
_STATISTICS = "running_mean", "running_var"


def _averaged(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, and BatchNorm's statistics. Other buffers may be masks or counters, whose mean is neither."""
    statistics = {id(getattr(layer, key)) for layer in norm_layers(list(model.modules())) for key in _STATISTICS}
    return dict(model.named_parameters()) | {name: b for name, b in model.named_buffers() if id(b) in statistics}


def _changes(tensor: Tensor) -> bool:
    return tensor.requires_grad or not isinstance(tensor, nn.Parameter)


def _emptiest(held: Sequence[int]) -> int:
    return min(reversed(range(len(held))), key=held.__getitem__)  # device 0 is the last choice


def average_bytes(model: nn.Module, strategy: Capabilities, devices: int) -> list[int]:
    """What the average of a model that is not yet sharded will take on each device."""
    sharded, held = sharded_weights(model) if strategy.shards_weights else {}, [0] * devices
    for name, tensor in _averaged(model).items():
        if _changes(tensor):
            size = (first_shard(tensor, devices) if name in sharded else tensor).nbytes
            held[_emptiest(held) if strategy.persistent_replicas else 0] += size
    return [sum(held)] * devices if strategy.process_per_device else held


class WeightAverage(Callback):
    """The callback that keeps the average. Where devices have replicas, each averages a part of its own.

    As in torch's `AveragedModel`, it starts from the weights after the first step. A weight that was never trained
    is its own average, and takes no memory.
    """

    def __init__(self, strategy: Strategy, decay: float, meter: Meter) -> None:
        self._strategy, self._meter, self._update = strategy, meter, get_ema_multi_avg_fn(decay)
        self._averages: dict[str, tuple[int, Tensor]] = {}  # each with the index of its replica
        self._replicas: list[nn.Module] = []
        self._tensors: list[dict[str, Tensor]] = []
        for name, weight in strategy.module.named_parameters():
            if weight.requires_grad and weight.dtype in (torch.bfloat16, torch.float16):
                raise SettingError(
                    f"trainer.ema={decay} cannot average {name} in {weight.dtype}, where its updates would be lost to "
                    "rounding: build the model in fp32, and use trainer.precision for the passes."
                )

    @torch.no_grad()
    def on_step(self, run: Run) -> None:
        tensors, groups = self._current(), defaultdict(list)
        for name, tensor in tensors[0].items():
            if name in self._averages:
                replica, average = self._averages[name]
                groups[average.device, average.dtype].append((average, tensors[replica][name]))
            elif _changes(tensor):
                self._keep(name, tensor)
        for pairs in groups.values():
            self._update(*map(list, zip(*pairs, strict=True)), run.step)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """A block in which the model holds the average, on all devices. Every rank must enter it."""
        self._swap()
        try:
            self._strategy.follow_edits()
            yield
        finally:
            self._swap()
        self._strategy.follow_edits()

    def tensors(self) -> dict[str, Tensor]:
        """The averages, by their weights' names. Where a weight is sharded, so is its average."""
        return {name: average for name, (_, average) in self._averages.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.tensors()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, average in state["weights"].items():
            self._keep(name, self._strategy.weights.own_part(name, average))

    def _current(self) -> list[dict[str, Tensor]]:
        """Each replica's tensors. The replicas are made anew when a callback freezes a layer."""
        if (replicas := self._strategy.replicas()) != self._replicas:
            self._replicas, self._tensors = replicas, list(map(_averaged, replicas))
        return self._tensors

    def _keep(self, name: str, values: Tensor) -> None:
        tensors = self._current()
        held = [0] * len(tensors)
        for replica, average in self._averages.values():
            held[replica] += average.nbytes
        replica = _emptiest(held)
        average = values.detach().to(tensors[replica][name], copy=True)
        self._averages[name] = replica, average
        self._meter.adopt(average, replica)

    @torch.no_grad()
    def _swap(self) -> None:
        own = self._current()[0]
        for name, (_, average) in self._averages.items():
            trained = own[name].clone()
            own[name].copy_(average)
            average.copy_(trained)
