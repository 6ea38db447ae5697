"""A copy of the model that stays on its device."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from balanced.comm.buckets import ReadyEvents
from balanced.comm.copy import copies
from balanced.core.devices import DeviceStream
from balanced.core.metrics import LossFn, Sums, score
from balanced.engine.casts import needs_cache
from balanced.engine.flat_weights import flat_copies
from balanced.engine.overlap import recording_ready_events
from balanced.optim.update import Update, separate_gradients
from balanced.replication.module_state import ModuleState
from balanced.replication.replicate import Cloner
from balanced.replication.sync_batchnorm.functional import Normalise
from balanced.replication.sync_batchnorm.layers import BatchNormOverride, PassMoments, norm_layers
from balanced.replication.thread_safety import sharing_cpu_generator

T = TypeVar("T")
Grads = list[Tensor | None]


class Outcome(NamedTuple):
    """What one pass of one replica gives, besides its gradients."""

    sums: Sums
    moments: PassMoments
    ready: ReadyEvents


class Replica:
    """A device's copy of the model, with its gradients. On `home`, device 0, it is the user's module itself."""

    def __init__(
        self,
        stream: DeviceStream,
        home: DeviceStream,
        module: nn.Module,
        loss_fn: LossFn,
        update: Update,
        policy: str,
        flat: bool = False,
    ) -> None:
        self.stream, self._loss_fn, self._update = stream, loss_fn, update
        self.weights: list[Tensor] = list(module.parameters())
        self.state = ModuleState(module)
        if stream is not home:
            masters, self.weights, buffers = self.weights, [], list(module.buffers())
            own = flat_copies(module, home, stream) if flat else copies(masters, home, stream)
            for master, copy in zip(masters, own, strict=True):
                self.weights.append(nn.Parameter(copy, master.requires_grad))
                vars(self.weights[-1]).update(vars(master))
            new = [*self.weights, *copies(buffers, home, stream)]
            with stream.scope(), torch.no_grad():
                self.state = Cloner(self.state)([*masters, *buffers], new, home.device, stream.device)
        self.modules = self.state.modules
        self.layers = norm_layers(self.modules, policy)
        self.written: list[Tensor] = []  # what its passes have been seen to write
        self.layer_groups = [0] * len(self.weights)
        with stream.scope():
            self._scale = torch.ones((), device=stream.device)
        self._scale_value = 1.0
        self._needs_cache: bool | None = None
        # Held here and not in `.grad`, where `zero_grad()` could free what a graph writes to.
        self.grads: Grads = [None] * len(self.weights)
        self.derived: dict[Any, Any] = {}  # what others keep of `grads`: it must not outlive them

    def addresses(self) -> list[int]:
        """Where each weight is in memory."""
        return [weight.data_ptr() for weight in self.weights]

    def drop_grads(self) -> None:
        """Free the gradients, and whatever was derived from them."""
        self.grads = [None] * len(self.weights)
        self.derived.clear()

    def follow_scale(self) -> None:
        """Copy fp16's loss scale to the device, where a CUDA graph reads it."""
        if self._scale_value != self._update.scale:
            self._scale_value = self._update.scale
            with self.stream.scope():
                self._scale.fill_(self._scale_value)

    def train(
        self,
        shard: Any,
        sync: Normalise | None,
        shares: Sequence[int],
        cache_casts: bool | Literal["if needed"] = True,
        loss_fn: LossFn | None = None,
    ) -> Outcome:
        """Add the gradient of `shard`'s summed loss to `grads`. `loss_fn` replaces the replica's own.

        Autocast's cache saves a weight's second cast, but holds those that a checkpointed block would free. So
        "if needed" keeps it only if the first such pass needs it.
        """
        learns = cache_casts == "if needed"
        cache = self._needs_cache is not False if learns else bool(cache_casts)
        self.derived.clear()
        for weight, grad in zip(self.weights, self.grads, strict=True):
            weight.grad = grad
        norms = BatchNormOverride(self.layers, sync, shares)
        try:
            # Autograd has one thread per GPU: replicas that all-reduced in it would wait on each other for ever.
            with norms.installed(), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                with self._update.autocast(self.stream.device, cache):
                    loss, sums = score((loss_fn or self._loss_fn)(self.modules[0], shard))
                if learns and self._needs_cache is None:
                    self._needs_cache = needs_cache(loss)
                recording = recording_ready_events(self.weights, self.layer_groups, self.stream)
                with recording as ready, sharing_cpu_generator():
                    self._update.backward(loss, self._scale)
            separate_gradients(self.weights)
        finally:
            self.grads = [weight.grad for weight in self.weights]
            for weight in self.weights:
                weight.grad = None
        return Outcome(sums, norms.take_moments(), ready)

    def forward(
        self, run: Callable[[nn.Module], T], sync: Normalise | None, shares: Sequence[int]
    ) -> tuple[T, PassMoments]:
        """`run(model)` as a forward pass with no backward pass, in the caller's grad mode."""
        norms = BatchNormOverride(self.layers, sync, shares)
        with norms.installed(), self._update.autocast(self.stream.device):
            result = run(self.modules[0])
        return result, norms.take_moments()

    def evaluate(
        self, shard: Any, sync: Normalise | None, shares: Sequence[int], loss_fn: LossFn | None = None
    ) -> Outcome:
        """The sums of `shard`, without gradients."""
        norms = BatchNormOverride([layer for layer in self.layers if layer.running_mean is None], sync, shares)
        with norms.installed(), torch.no_grad(), self._update.autocast(self.stream.device):
            return Outcome(score((loss_fn or self._loss_fn)(self.modules[0], shard))[1], PassMoments(), {})
