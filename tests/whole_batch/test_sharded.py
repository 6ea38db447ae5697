"""A `WholeBatchLoss` under `fsdp`, where `forward` and `loss` both have to gather their weights."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from balanced.strategies.fsdp import coordinator
from balanced.utils.errors import RunError
from tests.support import sharded
from tests.support.coupled import PROBLEMS, Problem, Towers, assert_same, info_nce, plain_loop, tiny_clip, under
from tests.support.ranks import in_ranks
from tests.support.scenarios import VOCAB
from tests.whole_batch import test_exact
from tests.whole_batch.test_exact import CPUS, OutOfMemory, assert_same_draws, calls, draws, faults, too_large

SIZES = 12, 7, 12
CUTS = ((2, 7, 3), 1), ((0, 5, 7), 1), ((9, 0, 3), 3)


def scaled(make):
    model = make()
    model.logit_scale = nn.Parameter(torch.tensor(1.0))
    return model


def texts(rows, generator):
    return tuple(torch.randint(VOCAB, (2, rows, 3), generator=generator))


def encode(model, shard):
    return tuple(model(side).mean(1) for side in shard)


def projected(model, x):
    x = model.head(x @ model.embed.weight).tanh() @ model.embed.weight
    return model.blocks[0](x) + model.blocks[2].down.weight.sum(1)


def with_weights(model, features):
    """It calls a layer and a block, and reads weights several times, in a checkpoint too."""
    a, b = features
    return info_nce(model, (projected(model, a), checkpoint(projected, model, b, use_reentrant=False)))


class NormBlock(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh())


class Normed(Towers):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(NormBlock(), NormBlock(), nn.Linear(5, 4))


def stack(make, loss=info_nce):
    return Problem(partial(scaled, make), texts, encode, loss)


EVERY = {
    "blocks": stack(sharded.Stack),
    "weights in the loss": stack(sharded.Stack, with_weights),
    "skipped blocks": stack(sharded.Skipping),
    "batchnorm in blocks": replace(PROBLEMS["batchnorm"], model=Normed),
    "clip": replace(PROBLEMS["clip"], model=partial(tiny_clip, layers=2)),
    **{name: PROBLEMS[name] for name in ("dice", "queue")},
    **{
        make.__name__: stack(make)
        for make in (sharded.Adapted, sharded.Reaching, sharded.Awkward, sharded.Checkpointed, sharded.Tapped)
    },
}
FEW = ["weights in the loss", "batchnorm in blocks"]
MORE = [name for name in EVERY if name not in FEW]


def exact_runs(names, devices, world):
    return [
        (name, split, accumulate, under("fsdp", EVERY[name], devices, split, accumulate, world, SIZES))
        for name in names
        for split, accumulate in CUTS
    ]


def assert_exact(runs):
    wrong = []
    for name, split, accumulate, got in runs:
        try:
            assert_same(got, plain_loop(EVERY[name], accumulate, SIZES))
        except AssertionError as error:
            wrong.append(f"{name}, {split}, {accumulate}: {error}")
    assert runs and not wrong, "\n".join(wrong)


@pytest.mark.parametrize("names", [FEW, pytest.param(MORE, marks=pytest.mark.slow)], ids=["few", "more"])
def test_any_split_is_exact(names):
    assert_exact(in_ranks(partial(exact_runs, names), CPUS)[0])


def with_faults(devices, world):
    """Between two blocks, in forward and in backward, and in a loss that has gathered weights."""
    results = [under("fsdp", stack(sharded.Short, with_weights), devices, None, 1, world, SIZES)]
    for accumulate, in_backward in (1, False), (1, True), (2, True):
        planted = OutOfMemory(with_weights, [2] * (world.rank == 0), in_backward)
        results.append(under("fsdp", stack(sharded.Stack, planted), devices, None, accumulate, world, SIZES))
        assert planted.raised == len(planted.calls)
    return results


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_after_running_out_of_memory(ranks):
    for got in in_ranks(with_faults, CPUS[:ranks])[0]:
        assert_same(got, plain_loop(stack(sharded.Stack, with_weights), sizes=SIZES))


def gathers(devices, world):
    """The all-gathers of a step and an evaluation: of a `WholeBatchLoss`, and of its forward pass with a plain loss."""
    counted, real = [], coordinator.all_gather
    coordinator.all_gather = lambda *tensors: counted.append(real(*tensors))
    under("fsdp", EVERY["blocks"], devices, None, 1, world, (12,))
    whole = len(counted)
    sharded.run("fsdp", sharded.Scenario(Twice, sizes=(12,)), devices, world)
    return whole, len(counted) - whole


class Twice(sharded.Stack):
    def forward(self, ids):
        return super().forward(ids) + super().forward(ids)


def writing(model, features):
    with torch.no_grad():
        model.embed.weight.mul_(0.9)
    return info_nce(model, features)


def as_under_ddp(devices, world):
    made = [calls("fsdp", accumulate, world) for accumulate in (1, 2)]
    return list(faults("fsdp", world)), draws("fsdp", world), made, too_large("fsdp", world), gathers(devices, world)


@pytest.mark.slow
def test_faults_draws_and_the_number_of_passes_and_gathers():
    for rank, (exact, drawn, made, failed_losses, (whole, plain)) in enumerate(in_ranks(as_under_ddp, CPUS)):
        for name, got in exact * (rank == 0):
            assert_same(got, test_exact.expected(name))
        assert_same_draws(*drawn)
        loss = {} if rank else {("info_nce", True): 1}
        assert made == [{("embed", True): 1} | loss, {("embed", False): 2, ("embed", True): 2} | loss]
        assert failed_losses == (0 if rank else 3)
        assert whole == plain + 1  # the weights outside the blocks, once more for the backward pass


def write_in_the_loss(devices, world):
    with pytest.raises(RunError, match=r"writes to model\.embed\.weight") as error:
        under("fsdp", stack(sharded.Stack, writing), devices, None, 1, world, SIZES)
    return str(error.value)


@pytest.mark.slow
def test_a_loss_that_writes_to_a_sharded_weight_is_named():
    assert "parallel=ddp" in in_ranks(write_in_the_loss, CPUS[:1])[0]
