"""Users' parts for the harness's tests, some with faults."""

import ctypes
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import Dataset

from balanced.training import throughput
from tests.support import watchdog_clock
from tests.support.processes import until


class Rows(Dataset):
    classes = 3

    def __init__(self, count, seed=0, noise=0.0):
        generator = torch.Generator().manual_seed(seed)
        self.x, self.noise = torch.randn(count, 6, generator=generator), noise
        self.y = self.x[:, :3].argmax(1)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + self.noise * torch.randn(6), self.y[index]


class Net(nn.Module):
    """Does `fault` in the forward passes from number `at` on: on `rank`, or for shares of `rows`.

    A forward pass takes `pause` seconds. With `clock` those, and the faults', are all the time that the watchdog sees.
    """

    def __init__(
        self, dropout=0.0, norm=False, fault=None, at=1, rank=None, rows=None, once=None, pause=0.0, clock=False
    ):
        super().__init__()
        if clock:
            watchdog_clock.install()
        middle = nn.BatchNorm1d(16) if norm else nn.Identity()
        self.layers = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), middle, nn.Dropout(dropout), nn.Linear(16, 3))
        self.fault, self.at, self.rank, self.rows, self.once = fault, at, rank, rows, once
        self.pause, self.clock, self.calls = pause, clock, 0

    def forward(self, x):
        if self.pause:
            (watchdog_clock.spend if self.clock else time.sleep)(self.pause)
        self.calls += self.training
        here = (self.rank is None or dist.get_rank() == self.rank) and self.rows in (None, len(x))
        if (
            self.fault
            and self.training
            and here
            and self.calls >= self.at
            and not (self.once and Path(self.once).exists())
        ):
            if self.once:
                Path(self.once).touch()
            return FAULTS[self.fault](self.layers(x))
        return self.layers(x)


class ShortOfMemory(Net):
    """Runs out of memory on more than `most` rows, in training and in evaluation, on the last rank."""

    def __init__(self, most=(99, 99), **options):
        super().__init__(**options)
        self.most = most

    def forward(self, x):
        last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
        if last and len(x) > self.most[not self.training]:
            out_of_memory()
        return super().forward(x)


class CompilesAlone(Net):
    """On the ranks' clocks a step takes a second, but for step 11, in which rank 1 alone compiles something."""

    def forward(self, x):
        y = super().forward(x)
        throughput.time = SimpleNamespace(perf_counter=lambda: self.calls + 1e6 * (self.calls >= 11))
        compiles = self.training and self.calls == 11 and dist.get_rank() == 1
        return torch.compile(lambda t: t * 1, backend="eager")(y) if compiles else y


class TiedSparse(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 16, sparse=True)
        self.layers[-1].weight = self.table.weight


def _raise(y):
    raise ZeroDivisionError("planted")


def out_of_memory(*_):
    raise torch.OutOfMemoryError("planted")


def _signal(number):
    return lambda y: os.kill(os.getpid(), number) or y


def _in_backward(action):
    def fault(y):
        y.register_hook(action)
        return y

    return fault


def _compile_slowly(y):
    return torch.compile(lambda t: t * 1, backend=lambda graph, inputs: watchdog_clock.spend(5) or graph)(y)


def _hang(action):
    return lambda y: watchdog_clock.release() or action(y)


def _wait_for_the_test(y):
    """Until the file `paused` in the working folder is removed."""
    (paused := Path("paused")).touch()
    until(lambda: not paused.exists())
    return y


FAULTS = {
    "compile": _compile_slowly,
    "nan": lambda y: y * torch.nan,
    "nan gradient": _in_backward(lambda grad: grad * torch.nan),
    "raise": _raise,
    "out of memory": out_of_memory,
    "wait": _wait_for_the_test,
    "sleep": _hang(lambda y: time.sleep(1000)),
    "sleep in backward": _in_backward(_hang(lambda grad: time.sleep(1000))),
    "hold": lambda y: ctypes.PyDLL(None).sleep(1000),  # without releasing the interpreter
    "kill": _signal(signal.SIGKILL),
    "freeze": _hang(_signal(signal.SIGSTOP)),
    "term": _signal(signal.SIGTERM),
    "int": _signal(signal.SIGINT),
}


def job(*overrides, **model):
    """Arguments for these parts: 50 rows in batches of 16, so an epoch ends with a batch of 2."""
    return [
        f"--config-dir={Path(__file__).parent / 'conf'}",
        "model=planted",
        "data=planted",
        *(f"+model.{key}='{v}'" if isinstance(v, str) else f"+model.{key}={v}" for key, v in model.items()),
        "trainer.batch_size=16",
        "trainer.epochs=3",
        *overrides,
    ]


class Thaw(torch.optim.lr_scheduler.LRScheduler):
    """Keeps the first layer frozen for three steps."""

    def get_lr(self):
        for weight in self.optimizer.param_groups[0]["params"][:2]:
            weight.requires_grad_(self.last_epoch >= 3)
        return self.base_lrs
