"""A small model with BatchNorm in a `BalancedStep`, beside its twin in a plain loop."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from balanced import BalancedStep
from tests.support.scenarios import assert_same_state

CPUS = ["cpu"] * 3


ADAMW = partial(optim.AdamW, lr=0.01)


def loss_fn(model, shard):
    x, y = shard
    logits = model(x)
    odd = y % 2 == 1
    hits = logits.argmax(1) == y
    return F.cross_entropy(logits, y, reduction="sum"), len(y), {"hit": hits.sum(), "odd": (hits[odd].sum(), odd.sum())}


def make_model(bias=True):
    torch.manual_seed(0)
    layers = nn.Linear(5, 16, bias), nn.Tanh(), nn.BatchNorm1d(16, affine=bias), nn.Linear(16, 4, bias)
    return nn.Sequential(*layers).double()


def batches(count, rows=9):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(rows, 5, generator=generator).double(), torch.arange(rows) % 4) for _ in range(count)]


def plain_step(model, optimizer, batch):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        return loss

    return optimizer.step(closure).item()


def pair(make_optimizer=ADAMW, bias=True, **options):
    bare = make_model(bias)
    step = BalancedStep(make_model(bias), loss_fn, make_optimizer, CPUS, **{"gpu0_bsz": 1} | options)
    return bare, make_optimizer(list(bare.parameters())), step


def assert_steps_alike(bare, optimizer, step, data):
    for batch in data:
        assert float(step(batch)) == pytest.approx(plain_step(bare, optimizer, batch), rel=1e-9)
    assert_same_state(step.module.state_dict(), bare.state_dict())
