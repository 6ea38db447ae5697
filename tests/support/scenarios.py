"""Small training jobs in fp64, and a plain PyTorch loop that says what each must give."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

from balanced import BalancedStep
from balanced.base_strategy import Setup
from balanced.comm.world import World
from balanced.core.batch import cut
from balanced.core.split import Chunker, Splitter
from balanced.optim.update import Update
from balanced.strategies import BUILDERS
from balanced.training.tasks import Classification
from tests.support import spies

VOCAB = 11


class Words(nn.Module):
    """Tied and frozen weights, one that no sample uses, and one that only token 0 uses."""

    def __init__(self, sparse=False, tied=True):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 6, sparse=sparse)
        self.frozen = nn.Linear(6, 6).requires_grad_(False)
        self.mix, self.rare, self.never = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.head = nn.Linear(6, VOCAB)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        self.mix.weight.data = self.mix.weight.data.clone()  # moves its storage, as cuDNN's RNNs do
        x = self.mix(self.frozen(self.embed(ids)).tanh()).tanh()
        if (ids == 0).any():
            x = x + self.rare(x) * (ids == 0).unsqueeze(-1)
        return self.head(x)


class WideWords(nn.Module):
    """The task may take its tied last layer in slices."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 4), nn.Linear(4, 32)
        self.head.weight = self.embed.weight

    def before_head(self, ids):
        return self.embed(ids).tanh()

    def forward(self, ids):
        return self.head(self.before_head(ids))


class Positions(nn.Module):
    """In a pass of one row, autograd gives its two tables the same gradient tensor."""

    def __init__(self):
        super().__init__()
        self.embed, self.tables = nn.Embedding(VOCAB, VOCAB), nn.ParameterList(torch.randn(2, 5, VOCAB).unbind())

    def forward(self, ids):
        return self.embed(ids) + self.tables[0].unsqueeze(0) + self.tables[1].unsqueeze(0)


class SparsePositions(Positions):
    """Its two sparse gradients share their values, at any number of rows."""

    def __init__(self):
        super().__init__()
        self.words, self.kinds = (nn.Embedding(VOCAB, VOCAB, sparse=True) for _ in range(2))

    def forward(self, ids):
        return super().forward(ids) * (self.words(ids) + self.kinds(ids))


class OptionalTable(Positions):
    """Its tables share a gradient only on a device whose rows all start with an even id."""

    def __init__(self):
        super().__init__()
        self.embed.sparse = True

    def forward(self, ids):
        first, second = (table.unsqueeze(0) for table in self.tables)
        return torch.cat([self.embed(row[None]) + first + (0 if row[0] % 2 else second) for row in ids])


class Images(nn.Module):
    """BatchNorm over images and over rows, one layer called twice, and one with a cumulative average."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3)
        self.linear, self.rows = nn.Linear(12, 5, bias=False), nn.BatchNorm1d(5, momentum=None)
        self.head = nn.Linear(5, VOCAB)
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.calls += self.training
        x = self.norm(self.norm(self.conv(x)).tanh())
        return self.head(self.rows(self.linear(x.tanh().flatten(1))).tanh())


def word_batch(rows, generator):
    ids = torch.randint(1, VOCAB, (rows, 5), generator=generator)
    if rows % 2 == 0:
        ids[-1, 0] = 0
    targets = torch.randint(VOCAB, (rows, 5), generator=generator)
    targets[torch.rand(rows, 5, generator=generator) < 0.4] = -100
    targets[: rows // 4] = -100  # a whole share with nothing to count
    targets[-1, 0] = 1
    return ids, targets


def image_batch(rows, generator):
    images = 3 + torch.randn(rows, 2, 4, 4, generator=generator, dtype=torch.float64)
    return images, torch.randint(VOCAB, (rows,), generator=generator)


def grouped_adamw(weights):
    groups = [{"params": [w for w in weights if w.dim() > 1]}]
    groups.append({"params": [w for w in weights if w.dim() <= 1], "weight_decay": 0.0, "lr": 0.03})
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.2)


sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.05)


@dataclass(frozen=True)
class Scenario:
    """For three devices. The later batches are short, down to fewer rows than devices."""

    model: Callable = Words
    batch: Callable = word_batch
    optimizer: Callable = sgd
    sizes: tuple = (12, 12, 7, 2, 1, 12)
    gpu0_bsz: int | None = None
    split: tuple | None = None
    accumulate: int = 1
    clip_norm: float | None = None
    shard_optimizer: bool | None = None

    @property
    def batchnorm(self):
        return self.model is Images

    def build(self):
        torch.manual_seed(1)
        generator = torch.Generator().manual_seed(2)
        return self.model().double(), [self.batch(rows, generator) for rows in self.sizes]


images = partial(Scenario, Images, image_batch, sizes=(12, 12, 7, 3, 12))
SCENARIOS = {
    "even": Scenario(),
    "uneven": Scenario(gpu0_bsz=1),
    "device 0 idle": Scenario(gpu0_bsz=0, optimizer=grouped_adamw),
    "device 1 idle": Scenario(split=(9, 0, 3), clip_norm=0.1),
    "accumulation": Scenario(gpu0_bsz=2, accumulate=3, optimizer=grouped_adamw, clip_norm=0.1),
    "sharded": Scenario(gpu0_bsz=2, optimizer=grouped_adamw, shard_optimizer=True),
    "whole tensors": Scenario(gpu0_bsz=2, optimizer=partial(torch.optim.Adafactor, lr=0.05)),
    "wide head": Scenario(WideWords, gpu0_bsz=1, accumulate=2),
    "one gradient for two": Scenario(Positions, optimizer=torch.optim.Adagrad, gpu0_bsz=2, accumulate=2),
    "sparse": Scenario(partial(Words, True, False), optimizer=partial(torch.optim.SGD, lr=0.1), gpu0_bsz=2),
    "sparse, one gradient for two": Scenario(SparsePositions, optimizer=partial(torch.optim.SGD, lr=0.1), gpu0_bsz=1),
    "sparse, one gradient at times": Scenario(OptionalTable, optimizer=partial(torch.optim.SGD, lr=0.1), gpu0_bsz=1),
    "closure": Scenario(gpu0_bsz=2, optimizer=partial(torch.optim.LBFGS, lr=0.1, max_iter=3), sizes=(12, 12)),
    "batchnorm, one row": images(gpu0_bsz=1, optimizer=grouped_adamw),
    "batchnorm, device 0 idle": images(gpu0_bsz=0, clip_norm=0.5),
    "batchnorm, accumulation": images(gpu0_bsz=1, accumulate=2, sizes=(12, 11, 7)),
}


def tokens():
    return nn.Sequential(nn.Embedding(VOCAB, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, VOCAB))


def fused_adam(weights):
    return torch.optim.Adam(
        [{"params": weights[:1], "lr": 0.01}, {"params": weights[1:]}], weight_decay=0.1, fused=True
    )


# Their models can be captured, and sizes come often enough to be replayed.
often = partial(Scenario, sizes=(12, 12, 12, 12, 7, 12, 7, 7, 11, 7, 12, 12))
REPLAYED = {
    "even": often(tokens, optimizer=partial(torch.optim.AdamW, lr=0.05, fused=True)),
    "accumulation": often(tokens, gpu0_bsz=2, accumulate=3, clip_norm=0.1, optimizer=fused_adam),
    "device 0 idle": often(tokens, gpu0_bsz=0),
    "wide head": often(WideWords, gpu0_bsz=1),
    "one gradient for two": often(Positions, gpu0_bsz=1),
    "batchnorm": often(Images, image_batch, grouped_adamw),
    "batchnorm, one row": often(Images, image_batch, gpu0_bsz=1, clip_norm=0.5),
    "batchnorm, device 1 idle": often(Images, image_batch, split=(8, 0, 4)),
    "batchnorm, accumulation": often(Images, image_batch, gpu0_bsz=1, accumulate=2),
}


def eventful_adam(device, graphs, gpu0_bsz=None):
    """The weights after steps in fp32 with a schedule, odd batches, a new beta, a reload and a new cache.

    With `graphs` they come from `BalancedStep`, and without from a plain loop.
    """
    model, batches = often(tokens, sizes=(12,) * 7 + (5,) + (12,) * 22).build()
    model.float().to(device)
    make = partial(torch.optim.AdamW, lr=0.02, fused=True)
    cache = []

    def loss_fn(model, shard):
        if len(shard[0]) > 3 and not torch.is_grad_enabled():
            cache.append(shard[0] + 1)
        return Classification()(model, shard)

    step = graphs and BalancedStep(
        model, loss_fn, make, [device] * 3, gpu0_bsz, clip_norm=0.3, graphs=True, recover=False
    )
    if step:
        spies.place_state(step, [1, 1, 1])  # so that an idle device owns a part too
    optimizer = step.optimizer if step else make(model.parameters())
    scheduler, start = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95), copy.deepcopy(optimizer.state_dict())
    for number, (x, y) in enumerate(batches):
        if number == 12:
            optimizer.param_groups[0]["betas"] = 0.5, 0.9
        if number == 17:
            optimizer.load_state_dict(start)
        if step:
            step((x, y))
            if number == 21:
                step.evaluate([(x, y)])
        else:
            optimizer.zero_grad()
            F.cross_entropy(model(x.to(device)).flatten(0, 1), y.to(device).flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            optimizer.step()
        scheduler.step()
    return model.state_dict()


def reference(scenario):
    """No code of the project: the final state, each step's loss, and the loss in evaluation."""
    model, batches = scenario.build()
    optimizer = scenario.optimizer(list(model.parameters()))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    losses = []
    for x, y in batches:

        def closure(x=x, y=y):
            optimizer.zero_grad()
            # BatchNorm sees one micro-batch at a time, on one device too.
            logits = torch.cat(
                [model(part) for part in x.tensor_split(scenario.accumulate if scenario.batchnorm else 1)]
            )
            loss = F.cross_entropy(logits.flatten(0, -2), y.flatten())
            loss.backward()
            if scenario.clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), scenario.clip_norm)
            return loss

        losses.append(optimizer.step(closure).item())
        scheduler.step()
    x, y = batches[0]
    losses.append(F.cross_entropy(model.eval()(x).flatten(0, -2), y.flatten()).item())
    return model.state_dict(), losses


def run(strategy_name, scenario, devices, world=None, build=None, wrap=lambda task: task, **options):
    """What `reference` gives, from a strategy."""
    world = world or World()
    model, batches = scenario.build()
    splitter = Splitter(len(devices), scenario.gpu0_bsz, scenario.split, scenario.accumulate)
    if strategy_name in ("single", "dp"):
        devices = devices[:1] if strategy_name == "single" else devices
        splitter = Chunker(len(devices), accumulate=scenario.accumulate)
    update = Update("fp64", scenario.clip_norm)
    options = {"shard_optimizer": scenario.shard_optimizer} | options
    setup = Setup(model, wrap(Classification()), scenario.optimizer, devices, splitter, update, world, **options)
    strategy = (build or BUILDERS[strategy_name])(setup)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(strategy.optimizer, 0.9)

    def mean_loss(method, batch):
        size = len(batch[0])
        if world.size > 1:
            parts = [cut(batch, micro[world.rank], size) for micro in splitter.rows(size)]
            batch = [torch.cat(column) for column in zip(*parts, strict=True)]
        sums = method(batch if len(batch[0]) else None, size)
        read = [each for each in world.gather(sums and sums.read()) if each]
        return sum(each["loss"] for each in read) / sum(each["count"] for each in read)

    losses = []
    for batch in batches:
        losses.append(mean_loss(strategy.train, batch))
        scheduler.step()
    losses.append(mean_loss(strategy.evaluate, batches[0]))
    with strategy.weights.collected():
        state = {key: value.cpu() for key, value in model.state_dict().items()}
    strategy.close()
    return state, losses


def assert_same_state(got, expected, tolerance=1e-9):
    assert list(got) == list(expected)
    for key, value in expected.items():
        error = (got[key].cpu().double() - value.cpu().double()).norm()
        assert error <= tolerance * value.double().norm(), f"{key} is off by {error:.1e}"


def assert_matches(result, scenario):
    state, losses = reference(scenario)
    assert_same_state(result[0], state)
    torch.testing.assert_close(result[1], losses, rtol=1e-9, atol=0)


def in_layer_groups():
    """Even a tiny model then sends its gradients in several groups of layers, if its devices share no memory."""
    return mock.patch("balanced.optim.partition.LEAST_BUCKET", 1)
