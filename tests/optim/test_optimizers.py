"""Optimizers that do more than step each tensor, and what users do to them between steps."""

from collections import defaultdict
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim

from balanced import BalancedStep
from tests.support.scenarios import assert_same_state
from tests.support.small_step import ADAMW, CPUS, assert_steps_alike, batches, loss_fn, make_model, pair


class Combined(optim.Optimizer):
    """One optimizer for the matrices and one for the rest, as Muon is used."""

    def __init__(self, weights):
        weights = list(weights)
        matrices, rest = [w for w in weights if w.dim() == 2], [w for w in weights if w.dim() != 2]
        self.parts = {"matrices": optim.SGD(matrices, lr=0.1, momentum=0.9), "rest": ADAMW(rest)}
        super().__init__([group for part in self.parts.values() for group in part.param_groups], {})

    def step(self, closure=None):
        loss = closure and closure()
        for part in self.parts.values():
            part.step()
        return loss


class Normalised(optim.SGD):
    """It divides by the norm of the whole gradient."""

    def step(self, closure=None):
        loss = closure and closure()
        nn.utils.clip_grad_norm_([w for group in self.param_groups for w in group["params"]], 0.01)
        super().step()
        return loss


class Listing(optim.Optimizer):
    """It steps the weights that it was made with, whatever its groups hold."""

    def __init__(self, weights):
        self.weights = list(weights)
        super().__init__(self.weights, {})

    def step(self, closure=None):
        loss = closure and closure()
        for weight in self.weights:
            weight.data.sub_(weight.grad, alpha=0.1)
        return loss


class Layerwise(optim.Optimizer):
    """Each tensor's rate depends on its position."""

    def __init__(self, weights):
        super().__init__(weights, {})
        self.lr = 0.1

    def rate(self, position):
        return self.lr * 0.7**position

    def step(self, closure=None):
        loss = closure and closure()
        for position, weight in enumerate(self.param_groups[0]["params"]):
            weight.data.sub_(weight.grad, alpha=self.rate(position))
        return loss


class Counting(Layerwise):
    calls = 0

    def rate(self, position):
        self.calls += position == 0
        return self.lr / self.calls


class Constant(Layerwise):
    def rate(self, position):
        return self.lr


def patched(weights):
    optimizer = optim.SGD(weights, lr=1)
    optimizer.step = partial(Normalised.step, Normalised(weights, lr=1))
    return optimizer


@pytest.mark.parametrize("kind", [Counting, Constant])
def test_an_optimizers_own_attributes_last_and_can_be_set(kind):
    bare, optimizer, step = pair(kind)
    assert_steps_alike(bare, optimizer, step, batches(2))
    optimizer.lr = step.optimizer.lr = 0.3
    assert len(step.optimizer.state) == 0
    assert_steps_alike(bare, optimizer, step, batches(2))


@pytest.mark.parametrize("kind", [Combined, partial(Normalised, lr=1), Listing, Layerwise, patched])
def test_an_optimizer_that_needs_all_tensors_gets_them(kind):
    assert_steps_alike(*pair(kind), batches(6))


def test_inner_optimizers_follow_a_scheduler_after_loading():
    bare, optimizer, step = pair(Combined)
    step.load_state_dict(step.state_dict())
    for each in optimizer, step.optimizer:
        each.param_groups[0]["lr"] = 0.5
    assert_steps_alike(bare, optimizer, step, batches(2))


EDITS = {
    "cleared": lambda model, optimizer: optimizer.state.clear(),
    "replaced": lambda model, optimizer: setattr(optimizer, "state", defaultdict(dict)),
    "one weight's dropped": lambda model, optimizer: optimizer.state.pop(model[0].weight),
    "changed in place": lambda model, optimizer: optimizer.state[model[3].weight]["exp_avg"][0].zero_(),
    "read": lambda model, optimizer: [state["exp_avg"].norm() for state in optimizer.state.values()][5],
}


@pytest.mark.parametrize("shard", [True, False])
@pytest.mark.parametrize("name", EDITS)
def test_the_optimizers_state_can_be_read_and_changed(name, shard):
    bare, optimizer, step = pair(shard_optimizer=shard)
    for _ in range(2):
        assert_steps_alike(bare, optimizer, step, batches(2))
        EDITS[name](bare, optimizer), EDITS[name](step.module, step.optimizer)
    torch.testing.assert_close(step.optimizer.state_dict(), optimizer.state_dict(), rtol=1e-8, atol=1e-14)


def _hooked(optimizer):
    weights = optimizer.param_groups[0]["params"]

    def before(*_):
        nn.utils.clip_grad_norm_(weights, 0.1)
        weights[0].data.mul_(0.9)

    def after(*_):
        for weight in weights:
            weight.data.clamp_(-0.3, 0.3).add_(weight.grad)

    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)
    return optimizer


@pytest.mark.parametrize("shard", [True, False])
@pytest.mark.parametrize("when", ["as it is made", "later"])
def test_step_hooks_see_and_change_whole_gradients_and_weights(when, shard):
    bare, optimizer, step = pair(ADAMW if when == "later" else lambda w: _hooked(ADAMW(w)), shard_optimizer=shard)
    if when == "later":
        _hooked(optimizer), _hooked(step.optimizer)
    for x, y in batches(7):
        step((x, y))
        optimizer.zero_grad()
        nn.functional.cross_entropy(bare(x), y).backward()
        optimizer.step()
    assert_same_state(step.module.state_dict(), bare.state_dict())
    assert all(weight.grad is None for weight in step.module.parameters())


def test_ctrl_c_in_the_optimizers_step_leaves_one_model():
    step, data = BalancedStep(make_model(), loss_fn, partial(optim.SGD, lr=0.1), CPUS), batches(8)
    for batch in data[:6]:
        step(batch)

    def interrupted(optimizer):
        optimizer.param_groups[0]["params"][0].data.add_(1)
        raise KeyboardInterrupt

    with mock.patch.object(optim.SGD, "step", interrupted), pytest.raises(KeyboardInterrupt):
        step(data[6])
    bare = make_model()
    bare.load_state_dict(step.module.state_dict())
    assert_steps_alike(bare, optim.SGD(bare.parameters(), lr=0.1), step, data[7:])


def test_a_refused_change_is_refused_until_it_is_undone():
    bare, optimizer, step = pair()
    assert_steps_alike(bare, optimizer, step, batches(2))
    head, step.module[3] = step.module[3], nn.Linear(16, 4).double()
    for _ in range(2):
        with pytest.raises(ValueError, match="not the module's"):
            step(batches(1)[0])
    step.module[3] = head
    assert_steps_alike(bare, optimizer, step, batches(2))
