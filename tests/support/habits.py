"""Models whose Python does not do the same on every batch, and a run of each with and without CUDA graphs."""

import itertools
import logging
import random
import time
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from balanced import BalancedStep

CALLS, SEEN, OWN, TICKS = 0, [], np.random.default_rng(0), itertools.count()
TURN = 14  # calls, which is after the step in which a graph would be checked


class Reversal(torch.autograd.Function):
    """Its backward pass reads `strength`."""

    strength, calls = 1.0, 0

    @staticmethod
    def forward(ctx, x, counting):
        ctx.counting = counting
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        Reversal.calls += ctx.counting
        return grad * Reversal.strength * (2 if Reversal.calls > TURN else 1), None


def late_attribute(model, x):
    model.calls += 1
    return x * 2 if model.calls > TURN / 2 else x


def late_global(model, x):
    global CALLS
    CALLS += 1
    return x * 2 if CALLS > TURN else x


def late_tensor(model, x):
    model.ticks += 1
    return x * (1 + model.ticks)


def only_when_not_compiling(model, x):
    return x if torch.compiler.is_compiling() else late_global(model, x)


def appends(model, x):
    SEEN.append(float(len(SEEN)))
    return x * 2 if len(SEEN) > TURN else x


def logs(model, x):
    logging.getLogger("habit").warning("a pass")
    return x


HABITS = {  # each with what the run says of it
    "late attribute": (late_attribute, "changes model.calls"),
    "late global": (late_global, "changes CALLS"),
    "host tensor": (late_tensor, "writes to model.ticks"),
    "not when compiling": (only_when_not_compiling, "changes CALLS"),
    "in backward": (lambda model, x: Reversal.apply(x, True), "changes Reversal.calls"),
    "iterator": (lambda model, x: x * 2 if next(TICKS) > TURN else x, "may use TICKS, which is an iterator"),
    "rare python draw": (lambda model, x: x * 2 if random.random() < 0.2 else x, "draws random numbers"),
    "python draw as a factor": (lambda model, x: x * random.uniform(0.9, 1.1), "draws random numbers"),
    "numpy draw": (lambda model, x: x * 2 if np.random.rand() < 0.2 else x, "draws random numbers"),
    "own numpy generator": (lambda model, x: x * 2 if OWN.random() < 0.2 else x, "draws random numbers"),
    "layer drop": (lambda model, x: x * 2 if torch.rand([]) < 0.2 else x, "on the host"),
    "branch on data": (lambda model, x: x * 2 if x.sum() > 0 else x, "reads a tensor's value"),
    "list of values": (lambda model, x: x * 2 if x.tolist()[0][0] > 0 else x, "reads a tensor's value"),
    "mask": (lambda model, x: x + x[x > 0].sum(), "indexes with a mask"),
    "appends to a list": (appends, "changes SEEN"),
    "clock": (lambda model, x: x * 2 if time.time() < 0 else x, "reads the clock"),
    "logs": (logs, "prints or logs"),
}


class Net(nn.Module):
    def __init__(self, habit=None, norm=False, dropout=0.0):
        super().__init__()
        self.first, self.last, self.dropout = nn.Linear(4, 4, bias=not norm), nn.Linear(4, 2), nn.Dropout(dropout)
        self.norm = nn.BatchNorm1d(4) if norm else nn.Identity()
        self.habit, self.calls, self.ticks = habit, 0, torch.zeros(())
        self.options = SimpleNamespace(gain=1.0)

    def forward(self, x):
        x = self.dropout(self.norm(self.first(x)).tanh()) * self.options.gain
        return self.last(self.habit(self, x) if self.habit else x)


def squares(model, x):
    return model(x).square().sum(), len(x)


def reset():
    global CALLS, OWN, TICKS
    CALLS, OWN, TICKS, Reversal.strength, Reversal.calls = 0, np.random.default_rng(0), itertools.count(), 1.0, 0
    SEEN.clear()
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def trained(make, devices, graphs, loss_fn=squares, steps=10, between=lambda step, number: None, sizes=(8,), **options):
    """The step, and the model's state after `steps` of it."""
    reset()
    step = BalancedStep(
        make().double(), loss_fn, lambda w: torch.optim.AdamW(w, 0.01), devices, graphs=graphs, **options
    )
    dice = torch.Generator().manual_seed(1)
    for number, size in zip(range(steps), itertools.cycle(sizes)):
        between(step, number)
        step(torch.randn(size, 4, dtype=torch.float64, generator=dice))
    return step, {name: value.cpu() for name, value in step.module.state_dict().items()}


def verdicts(caplog):
    return [record.getMessage() for record in caplog.records if record.getMessage().startswith("CUDA graphs:")]
