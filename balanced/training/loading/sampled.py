"""The sample order that `data.sampler` gives, made a function of the seed and the step."""

import logging
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler, Sampler

from balanced.training.loading.order import Order
from balanced.utils.errors import SampleError, SettingError
from balanced.utils.heartbeat import heartbeat
from balanced.utils.seeding import mix, own_generators, reseed, seed_host

_KEPT_SAMPLES = 2**20  # of earlier epochs: loaders run ahead of the step that a checkpoint or a message is about
log = logging.getLogger("balanced")


class SamplerEpochs:
    """The indices of each of a sampler's epochs. It is iterated once for each, in order, as in a plain loop."""

    def __init__(self, make: Callable[[], Any], target: str, dataset: Any, seed: int) -> None:
        self.target, self._make, self._dataset, self._seed = target, make, dataset, seed
        self._name = f"data.sampler ({target})"
        self._drawn: dict[int, NDArray[np.int64]] = {}
        self._start()
        sampler = self._sampler
        if not (hasattr(sampler, "__iter__") and hasattr(sampler, "__len__")):
            raise SettingError(f"{self._name} gave a {type(sampler).__name__}: a sampler needs __iter__ and __len__.")
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise SettingError(f"{self._name} would lose samples: the run divides each batch among ranks. Remove it.")
        self.length = len(sampler)
        if not self.length:
            raise SettingError(f"{self._name} is empty: it needs at least one index. Check its settings.")
        self.indices(0)  # so that a fault shows at once

    def indices(self, epoch: int) -> NDArray[np.int64]:
        """Those of one epoch."""
        if epoch not in self._drawn:
            # Any other sampler may count its passes, so it goes through the earlier ones too.
            if hasattr(self._sampler, "set_epoch") or type(self._sampler).__module__ == Sampler.__module__:
                self._next = epoch
            elif epoch < self._next:
                self._start()
            for each in range(self._next, epoch + 1):
                self._drawn[each], self._next = self._draw(each), each + 1
                if len(self._drawn) > 2 + min(_KEPT_SAMPLES // self.length, 1024):
                    del self._drawn[next(iter(self._drawn))]
        return self._drawn[epoch]

    def _start(self) -> None:
        seed_host(mix(self._seed, "sampler"))
        self._sampler, self._next = self._make(), 0
        of_dataset = set(map(id, own_generators(self._dataset)))
        self._generators = [each for each in own_generators(self._sampler) if id(each) not in of_dataset]

    def _draw(self, epoch: int) -> NDArray[np.int64]:
        heartbeat.beat(heartbeat.task)
        seed_host(seed := mix(self._seed, "sampler", epoch))
        for number, generator in enumerate(self._generators):  # one that has no seed would differ between ranks
            reseed(generator, mix(seed, number))
        try:
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(epoch)
            indices = np.fromiter(map(_index, islice(self._sampler, self.length + 1)), np.int64)
        except Exception as error:
            log.debug("The sampler failed", exc_info=True)
            reason = f"{type(error).__name__}: {error}".rstrip(".")
            raise SampleError(f"{self._name} failed in epoch {epoch + 1} ({reason}). Mend it.") from None
        if len(indices) != self.length:
            count = "more" if len(indices) > self.length else f"{len(indices):,}"
            raise SampleError(
                f"{self._name} has the length {self.length:,}, and gave {count} indices in epoch {epoch + 1}: "
                "yield len(sampler) of them in every epoch."
            )
        if len(outside := indices[(indices < 0) | (indices >= len(self._dataset))]):
            raise SampleError(
                f"{self._name} gave the index {outside[0]}, and data.train has {len(self._dataset):,} samples: "
                "build it for that dataset."
            )
        return indices


def _index(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"it gave a {type(value).__name__}, and must yield single indices, not batches") from None


@dataclass(frozen=True)
class SampledOrder(Order):
    """An order whose epochs come from a sampler."""

    sampler: SamplerEpochs

    def indices(self, step: int, ahead: bool = False) -> list[int]:
        epoch, position = divmod(step, self.steps_per_epoch)
        return list(self.sampler.indices(epoch)[position * self.batch_size :][: self.batch_size].tolist())

    def state_dict(self, step: int) -> dict[str, Any]:
        last_batch = self.indices(step - 1) if step else []
        return super().state_dict(step) | {"sampler": self.sampler.target, "last_batch": last_batch}

    def check(self, state: Mapping[str, Any], step: int) -> None:
        if state["last_batch"] != self.state_dict(step)["last_batch"]:
            log.warning(
                "data.sampler now gives other samples for step %d than the run trained on, so the rest of this epoch "
                "may repeat some and leave out others. Its settings or the data have changed, or it draws from a "
                "generator that has no seed.",
                step,
            )
