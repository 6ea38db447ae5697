"""Layers whose forward pass writes to the model, and models that are put together from them at random."""

import logging
import random
import types
from collections import deque

import numpy as np
import torch
from torch import nn

WIDTH = 5


class Writer(nn.Linear):
    """`exact` writers do not depend on the rows, so replicas can reproduce them. The others must be named by `word`."""

    exact, word = True, "state"

    def __init__(self, start=0):
        super().__init__(WIDTH, WIDTH)
        self.start = start  # the first step that writes, for those that wait
        self.set_up()

    def set_up(self):
        pass

    def forward(self, x):
        return super().forward(self.act(x)).tanh()


class HooksOnce(Writer):
    def set_up(self):
        self.inner, self.hooked = nn.Tanh(), False

    def act(self, x):
        if not self.hooked:
            self.inner.register_forward_hook(lambda _, args, out: 2 * out)
            self.hooked = True
        return self.inner(x)


class HooksForOnePass(Writer):
    def set_up(self):
        self.inner = nn.Tanh()

    def act(self, x):
        with self.inner.register_forward_hook(lambda _, args, out: 2 * out):
            return self.inner(x)


class RemovesItsHook(Writer):
    def set_up(self):
        self.inner, self.calls = nn.Tanh(), 0
        self.handle = self.inner.register_forward_hook(self.double)

    def double(self, _, args, out):
        return 2 * out

    def act(self, x):
        if self.calls == self.start + 1:
            self.handle.remove()
        self.calls += 1
        return self.inner(x)


class Taps(Writer):
    """A hook fills a dict through a closure. It is read after a BatchNorm layer, where the replicas synchronise."""

    def set_up(self):
        self.inner, self.norm, taps = nn.Tanh(), nn.BatchNorm1d(WIDTH), {}
        self.taps = taps
        self.inner.register_forward_hook(lambda _, args, out: taps.update(early=out))

    def act(self, x):
        return self.norm(self.inner(x)) + self.taps["early"]


class Counts(Writer):
    def set_up(self):
        self.holder = types.SimpleNamespace(calls=0, seen=deque(maxlen=2), table=np.zeros(2))
        self.log, self.lookup, self.plain = [], list(range(2000)), torch.zeros(())

    def act(self, x):
        holder = self.holder
        holder.calls += 1
        holder.seen.append(holder.calls)
        holder.table += 1
        self.log.append(torch.ones(()))
        self.lookup[-1] += 1
        self.plain += 1
        return (
            x
            * 10
            / float(
                holder.calls + sum(holder.seen) + holder.table[0] + sum(self.log) + self.lookup[-1] % 9 + self.plain
            )
        )


class Teacher(Writer):
    def set_up(self):
        self.teacher = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def act(self, x):
        self.teacher.weight.data.lerp_(self.weight.data, 0.3)
        return x + self.teacher(x)


class Clamps(Writer):
    def act(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.3, 0.3)
        return x


class ThroughNumpy(Writer):
    def act(self, x):
        self.bias.detach().numpy()[:] *= -1
        return x


class ThroughAnAlias(Writer):
    def set_up(self):
        self.row = self.weight.data[1]

    def act(self, x):
        self.row.mul_(0.5)
        return x


class HalvesLate(Writer):
    """Nothing in the module shows when it will write: the step comes with the batch."""

    def act(self, x):
        if CLOCK.step == self.start + 5:
            self.weight.data = self.weight.data / 2
        if CLOCK.step == self.start + 6:
            self.bias.data.mul_(2)
        return x


class Spectral(Writer):
    def set_up(self):
        self.inner = nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))

    def act(self, x):
        return self.inner(x)


class Caches(Writer):
    """One cache has the size of the share."""

    def set_up(self):
        self.ones = None

    def act(self, x):
        if not hasattr(self, "table"):
            self.register_buffer("table", torch.arange(float(WIDTH)), persistent=False)
        if self.ones is None or len(self.ones) != len(x):
            self.ones = torch.ones(len(x), 1)
        return x * self.ones + self.table


class Stashes(Writer):
    def act(self, x):
        self.last, self.mean = x, x.mean()
        return x


class FreezesLate(Writer):
    def set_up(self):
        self.norm, self.calls = nn.BatchNorm1d(WIDTH), nn.Buffer(torch.tensor(0))

    def act(self, x):
        self.calls = self.calls + 1
        if self.calls > self.start:
            self.norm.eval()
        return self.norm(x)


class InitialisesFromRows(Writer):
    exact = False

    def set_up(self):
        self.state, self.calls = nn.Parameter(torch.zeros(WIDTH)), 0

    def act(self, x):
        if self.calls == 3 * self.start:
            self.state.data.copy_(x.mean(0))
        self.calls += 1
        return x - self.state


class MovesABuffer(Writer):
    exact = False

    def set_up(self):
        self.state = nn.Buffer(torch.zeros(WIDTH))

    def act(self, x):
        y = x - self.state
        self.state.lerp_(x.detach().mean(0), 0.2)
        return y


class ReplacesABuffer(MovesABuffer):
    def act(self, x):
        self.state = 0.8 * self.state + 0.2 * x.detach().mean(0)
        return x - self.state.mean() * 0


class MovesAnAttribute(Writer):
    exact = False

    def set_up(self):
        self.state = torch.zeros(WIDTH)

    def act(self, x):
        y, self.state = x - self.state, 0.8 * self.state + 0.2 * x.detach().mean(0)
        return y


class MovesANumber(Writer):
    exact = False

    def set_up(self):
        self.state = {"level": 0.0}

    def act(self, x):
        y = x - self.state["level"]
        self.state["level"] = x.mean().item()
        return y


class CountsRows(Writer):
    exact = False

    def set_up(self):
        self.state = 1

    def act(self, x):
        y = x / self.state
        self.state += len(x)
        return y


class Instances(Writer):
    exact, word = False, "running_mean"

    def set_up(self):
        self.norm = nn.InstanceNorm1d(1, track_running_stats=True)

    def act(self, x):
        return self.norm(x[:, None])[:, 0]


class HidesItsTeacher(Writer):
    def set_up(self):
        self.hidden = types.SimpleNamespace(teacher=nn.Linear(WIDTH, WIDTH).requires_grad_(False), log=logging.root)

    def act(self, x):
        with torch.no_grad():
            self.hidden.teacher.weight.lerp_(self.weight, 0.3)
        return x + self.hidden.teacher(x)


class NotesItsShape(Writer):
    def act(self, x):
        self.rows, self.shape = len(x), x.shape
        return x.view(self.shape).view(self.rows, -1)


class MovesAnArray(Writer):
    exact = False

    def set_up(self):
        self.state = np.zeros(WIDTH)

    def act(self, x):
        self.state = 0.9 * self.state + 0.1 * x.detach().mean(0).numpy()
        return x


class GrowsABank(Writer):
    exact = False

    def set_up(self):
        self.state = nn.Buffer(torch.zeros(8, WIDTH))

    def act(self, x):
        self.state = torch.cat([self.state, x.detach()])
        return x


def _descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *_descendants(child))]


CLOCK = types.SimpleNamespace(step=0)
WRITERS = _descendants(Writer)


def random_model(seed):
    draw = random.Random(seed)
    exact = [kind for kind in WRITERS if kind.exact]
    kinds = draw.choices(exact if seed % 2 else WRITERS, k=draw.randint(1, 3))
    return [(kind, draw.randint(0, 2)) for kind in kinds]


def build(writers):
    return nn.Sequential(*(kind(start) for kind, start in writers), nn.Linear(WIDTH, 3))
