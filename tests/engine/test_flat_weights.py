"""Weights in flat buffers: few copies between devices, and no change that a user could see."""

import io
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from balanced import BalancedStep
from balanced.base_strategy import Setup
from balanced.core.devices import CPU
from balanced.core.split import Splitter
from balanced.engine.cuda_graphs import optimizer_graph
from balanced.strategies import BUILDERS
from benchmarks import links
from tests.support import spies
from tests.support.cpu_graphs import graphs_on_the_cpu
from tests.support.scenarios import SCENARIOS, assert_matches, assert_same_state, eventful_adam, in_layer_groups, run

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


def trained_by_the_harness(model, optimizer=ADAMW):
    """As the trainer builds it: nothing else holds the module, so its weights lie flat too."""
    return BUILDERS["balanced"](Setup(model, total, optimizer, [CPU] * 3, Splitter(3), left_alone=True))


@pytest.mark.parametrize("optimizer", [ADAMW, decay_groups])
def test_each_pair_of_devices_costs_one_copy_of_gradients_and_one_of_weights(optimizer):
    model, copies = nn.Sequential(*(nn.Linear(7, 7) for _ in range(30))), []
    strategy = trained_by_the_harness(model, optimizer)
    with spies.around_bucket_copies(lambda packed, send: (copies.append(packed), send())):
        strategy.train(torch.ones(6, 7), 6)
    assert len(copies) == 2 * 3 * 2
    assert copies[6].data_ptr() == model[0].weight.data_ptr()  # straight from the weights, with no packing
    for replica in strategy.replicas()[1:]:
        torch.testing.assert_close(replica.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_one_layer_is_saved_without_the_others():
    model, file = nn.Sequential(nn.Linear(2, 500), nn.Linear(500, 500)), io.BytesIO()
    trained_by_the_harness(model)
    torch.save(model[0].state_dict(), file)
    assert file.tell() < 10_000


def test_safetensors_takes_the_module(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    model, loaded = nn.Linear(4, 4), nn.Linear(4, 4)
    trained_by_the_harness(model)
    safetensors.save_model(model, tmp_path / "model")
    safetensors.load_model(loaded, tmp_path / "model")
    assert torch.equal(loaded.weight, model.weight)


def test_a_failed_capture_of_the_optimizers_step_changes_nothing(caplog):
    failing = mock.patch.object(optimizer_graph, "squared_norm", side_effect=torch.OutOfMemoryError("planted"))
    with graphs_on_the_cpu(), failing:
        assert_same_state(eventful_adam(CPU, graphs=True), eventful_adam(CPU, graphs=False), 1e-5)
    assert caplog.text.count("The optimizer's step cannot be captured (planted)") == 1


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
