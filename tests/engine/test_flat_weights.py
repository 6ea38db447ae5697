"""Weights in flat buffers: few copies between devices, and no change that a user could see."""

import io
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from balanced import BalancedStep
from balanced.core.devices import CPU
from benchmarks import links
from tests.support import spies
from tests.support.scenarios import SCENARIOS, assert_matches, in_layer_groups, run

ADAMW = partial(torch.optim.AdamW, lr=0.1)


@pytest.fixture(autouse=True)
def flat_on_the_cpu():
    with mock.patch("balanced.engine.flat_weights._FLAT_ON", "cpu"), links.packed():
        yield


def total(model, x):
    return model(x).square().sum(), len(x)


def decay_groups(weights):
    return ADAMW([{"params": [w for w in weights if w.dim() == dim], "weight_decay": dim - 1} for dim in (1, 2)])


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_scenario_is_exact(name):
    with in_layer_groups():
        assert_matches(run("balanced", SCENARIOS[name], [CPU] * 3), SCENARIOS[name])


@pytest.mark.parametrize("optimizer", [ADAMW, decay_groups])
def test_each_pair_of_devices_costs_one_copy_of_gradients_and_one_of_weights(optimizer):
    step = BalancedStep(nn.Sequential(*(nn.Linear(7, 7) for _ in range(30))), total, optimizer, [CPU] * 3)
    copies = []
    with spies.around_bucket_copies(lambda packed, send: (copies.append(packed), send())):
        step(torch.ones(6, 7))
    assert len(copies) == 2 * 3 * 2
    first = step.module[0].weight
    assert copies[6].data_ptr() == first.data_ptr()  # straight from the weights, with no packing


def test_one_layer_is_saved_without_the_others():
    step, file = BalancedStep(nn.Sequential(nn.Linear(2, 500), nn.Linear(500, 500)), total, ADAMW, 2), io.BytesIO()
    step(torch.ones(4, 2))
    torch.save(step.module[0].state_dict(), file)
    assert file.tell() < 10_000


def test_safetensors_takes_the_module(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    step, loaded = BalancedStep(nn.Linear(4, 4), total, ADAMW, 2), nn.Linear(4, 4)
    step(torch.ones(4, 4))
    safetensors.save_model(step.module, tmp_path / "model")
    safetensors.load_model(loaded, tmp_path / "model")
    assert torch.equal(loaded.weight, step.module.weight)


def test_a_view_that_was_taken_before_still_follows_its_weight():
    model = nn.Linear(4, 4)
    view, before = model.weight.detach(), model.weight.detach().clone()
    BalancedStep(model, total, ADAMW, 2)(torch.ones(4, 4))
    assert torch.equal(view, model.weight) and not torch.equal(view, before)


def test_channels_last_and_later_unfreezing_equal_a_plain_loop():
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Conv2d(3, 3, 2) for _ in range(3))).double().to(memory_format=torch.channels_last)
        model[1].requires_grad_(False)
        return model

    plain, x = make(), torch.randn(6, 3, 5, 5, dtype=torch.float64)
    step, optimizer = BalancedStep(make(), total, ADAMW, [CPU] * 3), ADAMW(plain.parameters())
    for number in range(4):
        for model in plain, step.module:
            model[1].requires_grad_(number >= 2)
        step(x)
        optimizer.zero_grad()
        (total(plain, x)[0] / len(x)).backward()
        optimizer.step()
    assert step.module[0].weight.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(step.module.state_dict(), plain.state_dict(), atol=1e-9, rtol=0)
