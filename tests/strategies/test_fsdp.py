"""`fsdp` trains as one device would, or says why it cannot."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from balanced.base_strategy import Setup
from balanced.core.split import Splitter
from balanced.strategies.fsdp.limits import refusal
from balanced.training.tasks import Classification
from balanced.utils.errors import RunError
from tests.support.ranks import in_ranks
from tests.support.scenarios import Scenario, Words, run
from tests.support.sharded import SHARDED, Stack, assert_all_match, every_scenario

CPUS = [torch.device("cpu")] * 3


SLOW = "unused experts", "own checkpoints", "inference mode", "large layers", "batchnorm in blocks"


def test_any_split_and_any_path_through_the_model_is_exact():
    names, recomputed = [name for name in SHARDED if name not in SLOW], ["unused experts", "batchnorm in blocks"]
    assert_all_match(in_ranks(partial(every_scenario, names, recomputed), CPUS)[0])


@pytest.mark.slow
def test_the_other_strategies_scenarios_are_exact_and_all_are_when_recomputed():
    names = "even", "device 1 idle", "accumulation", "wide head", "one gradient for two", "batchnorm, one row"
    assert_all_match(in_ranks(partial(every_scenario, (*names, *SLOW), list(SHARDED)), CPUS)[0])


class Misuse(Stack):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def through(self, block, x):
        return block(MISUSES[self.how][0](self, x))


def _write_in_block(model, x):
    down = model.blocks[0].down
    down.forward = lambda x: F.linear(x, down.weight) + down.weight.data.mul_(0.9).sum()
    return x


def _write_to_head(model, x):
    with torch.no_grad():
        model.head.weight.mul_(0.9)
    return x


def _rescale_for_evaluation(model, x):
    if not model.training:
        model.blocks[0].down.weight.data.div_(2)
    return x


def _write_in_third_pass(model, x):
    model.calls = getattr(model, "calls", 0) + 1
    if model.calls == 2 * 5 + 1:
        with torch.no_grad():
            model.blocks[0].down.weight.mul_(0.9)
    return x


def _cast_in_block(model, x):
    down = model.blocks[0].down
    down.forward = lambda x: F.linear(x.float(), down.float().weight).double()
    return x


def _penalise_gradient(model, x):
    return x + torch.autograd.grad(model.blocks[0](x).sum(), x, create_graph=True)[0]


def _weigh_by_gradient(model, x):
    (grad,) = torch.autograd.grad(model.blocks[0](x).sum(), model.blocks[0].up.weight, allow_unused=True)
    return x if grad is None else x / grad.norm()


def _train_one_weight(model, x):
    model.blocks[0](x.detach()).sum().backward(inputs=[model.blocks[0].up.weight])
    return x


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.shape = weight.shape
        return weight.sum()

    @staticmethod
    def backward(ctx, grad):
        return grad.expand(ctx.shape)


MISUSES = {
    "write": (_write_to_head, "writes to model.embed.weight"),
    "write through .data": (_write_in_block, "writes to model.blocks.0.down.weight"),
    "write from outside": (lambda m, x: x + m.blocks[0].down.weight.data.mul_(0.9).sum(), "writes to model.blocks.0"),
    "write in evaluation": (_rescale_for_evaluation, "writes to model.blocks.0.down.weight"),
    "write in a later pass": (_write_in_third_pass, "writes to model.blocks.0.down.weight"),
    "cast": (_cast_in_block, "writes to model.blocks.0.down.weight"),
    "function": (lambda m, x: x + Summed.apply(m.blocks[0].up.weight), "cannot gather model.blocks.0.up.weight"),
    "create_graph": (_penalise_gradient, "create_graph=True"),
    "a weight's gradient": (_weigh_by_gradient, "with respect to model.blocks.0.up.weight"),
    "backward to a weight": (_train_one_weight, "with respect to model.blocks.0.up.weight"),
}


def every_misuse(devices, world):
    errors = {}
    for how in MISUSES:
        with pytest.raises(RunError) as error:
            run("fsdp", Scenario(partial(Misuse, how), sizes=(4, 4, 4)), devices, world)
        errors[how] = str(error.value)
    return errors


def test_what_would_go_wrong_in_silence_is_named_in_the_step_that_does_it():
    for how, message in in_ranks(every_misuse, CPUS[:2])[0].items():
        assert MISUSES[how][1] in message and "parallel=ddp" in message


class Sign(torch.optim.Optimizer):
    """With `by_norm`, each tensor's step follows its norm, as in LARS."""

    def __init__(self, weights, by_norm=False):
        super().__init__(weights, {"by_norm": by_norm})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight -= 0.01 * weight.grad.sign() * (weight.norm() if group["by_norm"] else 1)


class OwnFormat(Sign):
    def state_dict(self):
        return {"states": list(self.state.values())}


def mixed():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).double())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"make_optimizer": Sign}, None),
        ({"make_optimizer": partial(Sign, by_norm=True)}, "cannot use Sign"),
        ({"make_optimizer": OwnFormat}, "OwnFormat, which has a state dict of its own"),
        ({"make_optimizer": torch.optim.Adafactor}, "cannot use Adafactor"),
        ({"make_optimizer": torch.optim.LBFGS}, "cannot use LBFGS"),
        ({"make_optimizer": lambda weights: torch.optim.Muon([w for w in weights if w.dim() == 2])}, "cannot use Muon"),
        ({"module": Words(sparse=True)}, "model.embed.weight, whose gradient is sparse"),
        ({"module": nn.Sequential(nn.Embedding(3, 3, max_norm=1))}, "model.0, whose max_norm"),
        ({"module": mixed()}, "model.0.weight in torch.float32 beside model.1.weight in torch.float64"),
        ({"shard_optimizer": False}, "parallel.shard_optimizer=false"),
    ],
)
def test_what_it_cannot_train_is_refused_by_name(change, words):
    why = refusal(replace(Setup(Stack(), Classification(), torch.optim.AdamW, CPUS, Splitter(3)), **change))
    assert why is None if words is None else words in why and "parallel=ddp" in why
