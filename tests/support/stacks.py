"""Models made of repeated blocks, among them blocks that are hard to run twice."""

import random
from collections import Counter

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from balanced.core.devices import active_stream
from balanced.utils import torch_internals
from tests.support import planted

WIDTH = 8
second_passes = Counter()  # by device


def device_index():
    return dist.get_rank() if dist.is_initialized() else getattr(active_stream(), "index", 0)


@torch.compiler.assume_constant_result
def _count():
    second_passes[device_index()] += torch_internals.in_backward()


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=16):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        _count()
        return x + self.down(self.middle(self.up(x)))

    def middle(self, h):
        return h.tanh()


class Normed(Block):
    def __init__(self, width=WIDTH, hidden=16):
        super().__init__(width, hidden)
        self.norm = nn.BatchNorm1d(hidden)

    def middle(self, h):
        return self.norm(h.tanh()).tanh()


class Dropping(Normed):
    def middle(self, h):
        keep = torch.empty_like(h[:, :1]).bernoulli_(0.8) * torch.rand_like(h[:, :1])
        return self.norm(torch.native_dropout(h.tanh(), 0.3, self.training)[0] * keep).tanh()


class HostDraws(Block):
    def __init__(self):
        super().__init__()
        self.own = torch.Generator().manual_seed(0)

    def middle(self, h):
        return (h * (random.random() + np.random.rand()) * torch.rand((), generator=self.own).item()).tanh()


class Counting(Block):
    def __init__(self):
        super().__init__()
        self.calls, self.sizes = 0, []
        self.register_buffer("steps", torch.zeros(()))
        self.register_buffer("large", torch.zeros(2**18))
        self.register_buffer("mean", torch.zeros(()))

    def middle(self, h):
        self.calls += 1
        self.sizes.append(len(h))
        self.steps += 1
        self.large += 0.1
        self.mean = 0.5 * self.mean + h.detach().mean()
        return (h * (self.calls + len(self.sizes)) / (2 + self.steps) + self.large[0] + self.mean).tanh()


class Spectral(Block):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.spectral_norm(self.up)


class InPlaceFirst(Block):
    def forward(self, x):
        return super().forward(F.leaky_relu(x, 0.3, inplace=True))


class SavesNoInput(Block):
    def forward(self, x):
        return super().forward(2 * x)


class Dense(Block):
    def forward(self, features, *, scale):
        return super().forward(sum(features) * scale["by"])


class OwnCheckpoint(Normed):
    def middle(self, h):
        return checkpoint(torch.tanh, super().middle(h), use_reentrant=False)


class Stack(nn.Module):
    """`call` says how the model calls its blocks."""

    def __init__(self, block=Block, call="plain", layers=3, **sizes):
        super().__init__()
        self.first, self.last = nn.Linear(6, sizes.get("width", WIDTH)), nn.Linear(sizes.get("width", WIDTH), 3)
        self.blocks, self.call = nn.ModuleList(block(**sizes) for _ in range(layers)), call

    def forward(self, x):
        features, scale = [x := self.first(x)], {}
        for block in [*self.blocks, *self.blocks] if self.call == "twice" else self.blocks:
            if self.call == "added in place":
                x += block(x)
            elif self.call == "growing list":
                scale["by"] = 1 / len(features)
                features.append(x := block(features, scale=scale))
            elif self.call == "checkpointed":
                x = checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        return self.last(x)


class _Hungry(Normed):
    def forward(self, x):
        kept = torch.is_grad_enabled() and not torch_internals.saves_through_hooks()
        if kept and len(x) > self.most and self.rank in (None, device_index()):
            raise torch.OutOfMemoryError("planted")
        return super().forward(x)


def short_of_memory(most=0, norm=False, rank=None):
    """A model whose blocks can keep the activations of `most` rows, on `rank` or everywhere."""
    model = Stack(_Hungry)
    for block in model.blocks:
        block.most, block.rank, block.norm = most, rank, block.norm if norm else nn.Identity()
    return model


def deep(norm=False):
    """Its activations outweigh its weights."""
    return Stack(Normed if norm else Block, layers=8, width=4, hidden=256)


def points(rows, generator):
    return torch.randn(rows, 6, generator=generator).double(), torch.randint(3, (rows,), generator=generator)


def wide():
    """Its weights outweigh its activations."""
    return Stack(layers=8, width=64, hidden=128)


class Sequences(torch.utils.data.TensorDataset):
    def __init__(self, count, seed=0, noise=None, tokens=64):
        x = torch.randn(count, tokens, 6, generator=torch.Generator().manual_seed(seed))
        super().__init__(x, x[..., :3].argmax(2))


def job(model, *overrides, sequences=False):
    """The arguments of a short run on one of these models."""
    data = [f"data.{part}._target_={__name__}.Sequences" for part in ("train", "val") if sequences]
    return planted.job(
        f"model._target_={__name__}.{model}", *data, "data.val.count=4", "trainer.max_steps=3", *overrides
    )
