"""The logic of replaying, on graphs that are recorded on the CPU. tests/gpu has the real ones."""

import copy
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from balanced import BalancedStep
from balanced.core.devices import CPU
from balanced.training.tasks import Classification
from benchmarks import links
from tests.support import spies
from tests.support.cpu_graphs import RecordedGraph, graphs_on_the_cpu
from tests.support.scenarios import (
    REPLAYED,
    assert_matches,
    assert_same_state,
    eventful_adam,
    fused_adam,
    in_layer_groups,
    run,
)

IMAGES = REPLAYED["batchnorm"]


@pytest.fixture(autouse=True)
def cpu_graphs():
    with graphs_on_the_cpu():
        yield


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", REPLAYED)
def test_replayed_steps_are_exact(name, packed):
    before = RecordedGraph.replays
    with links.packed() if packed else nullcontext(), in_layer_groups():
        result = run("balanced", REPLAYED[name], [CPU] * 3, graphs=True, recover=False)
    assert_matches(result, REPLAYED[name])
    assert RecordedGraph.replays - before >= len(REPLAYED[name].sizes)


@pytest.mark.parametrize("gpu0_bsz", [None, 0])
def test_the_replayed_update_follows_whatever_happens_between_steps(gpu0_bsz):
    with spies.calls_of("optimizer graph capture") as capture:
        assert_same_state(eventful_adam(CPU, True, gpu0_bsz), eventful_adam(CPU, graphs=False), 1e-5)
    # At first, for the beta, for the state, if new graphs moved the gradients, and if the odd batch moved idle totals.
    assert 3 <= capture.call_count <= 4 + (gpu0_bsz == 0)


def test_a_steady_step_runs_neither_python_of_the_model_nor_threads():
    model, batches = IMAGES.build()
    step = BalancedStep(model, Classification(), fused_adam, [CPU] * 2, graphs=True, recover=False)
    for batch in batches[:3]:
        step(batch)
    before = RecordedGraph.replays
    with spies.calls_of("replica threads") as threads, mock.patch.object(torch.optim.Adam, "step") as slow_step:
        step(batches[3])
    assert not threads.called and not slow_step.called
    assert (
        RecordedGraph.replays - before == 2 * 7
    )  # three BatchNorm reductions cut the forward pass, and three the backward


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda model, x, calls: model(x) * calls, r"differs from the eager step \(loss"),
        (lambda model, x, calls: model(model.norm(model.conv(x)).mean() + x if calls > 4 else x), "other BatchNorm"),
        (lambda model, x, calls: model(x) * x.sum().item(), r"cannot be captured.*graphs=False"),
    ],
)
def test_what_a_replay_would_get_wrong_is_refused(fault, message):
    calls = []

    def loss_fn(model, shard):
        calls.append(0)
        return fault(model, shard[0], len(calls)).square().sum(), len(shard[0])

    model, batches = IMAGES.build()
    step = BalancedStep(model, loss_fn, torch.optim.SGD, [CPU] * 2, graphs=True, recover=False)
    with pytest.raises(RuntimeError, match=message):
        for batch in batches[:3]:
            step(batch)


def test_the_quick_adam_leaves_hooks_and_loaded_state_to_work():
    job = REPLAYED["even"]
    model, batches = job.build()
    step, seen = BalancedStep(model, Classification(), job.optimizer, [CPU] * 2, graphs=True, recover=False), []
    for batch in batches[:4]:
        step(batch)
    state = step.state_dict()
    with spies.calls_of("fused Adam kernel") as quick:
        losses = [float(step(batch)) for batch in batches[:3]]
        step.load_state_dict(state)
        assert [float(step(batch)) for batch in batches[:3]] == losses and quick.call_count == 12
    with register_optimizer_step_post_hook(lambda optimizer, *_: seen.append(type(optimizer))):
        step(batches[0])
    assert seen.count(torch.optim.AdamW) == 2


class Headed(nn.Module):
    def __init__(self, use_head):
        super().__init__()
        self.body, self.head, self.use_head = nn.Linear(3, 3), nn.Linear(3, 3), use_head

    def forward(self, x):
        y = self.body(x)
        return y + self.head(y) if self.use_head(self, x) else y


def squares(model, x):
    return model(x).square().sum(), len(x)


def test_modes_that_use_other_weights_train_as_on_one_device():
    plain = Headed(lambda model, x: model.training).double()
    step = BalancedStep(copy.deepcopy(plain), squares, torch.optim.AdamW, [CPU] * 2, graphs=True, recover=False)
    optimizer = torch.optim.AdamW(plain.parameters())
    for mode in "EEEETEETTTTEEEE":
        x = torch.randn(4, 3, dtype=torch.float64)
        step.module.train(mode == "T")
        step(x)
        optimizer.zero_grad()
        (squares(plain.train(mode == "T"), x)[0] / 4).backward()
        optimizer.step()
    assert_same_state(step.module.state_dict(), plain.state_dict())


@pytest.mark.parametrize("sizes", [(4, 4, 4, 6), (6, 6, 6, 4), (4, 6, 4, 6)])
def test_shapes_that_use_other_weights_are_refused(sizes):
    step = BalancedStep(
        Headed(lambda _, x: len(x) > 2), squares, torch.optim.SGD, [CPU] * 2, graphs=True, recover=False
    )
    with pytest.raises(RuntimeError, match="reach other weights"):
        for rows in sizes:
            step(torch.randn(rows, 3))


class Unrolled(nn.Module):
    """One layer that runs many times, as in ALBERT or an unrolled RNN."""

    def __init__(self, switch=False):
        super().__init__()
        self.layer, self.gradient_checkpointing = nn.Linear(16, 16), switch

    def forward(self, x):
        for _ in range(6):
            x = self.layer(x).tanh()
        return x


@pytest.mark.parametrize(("checkpoints_itself", "casts"), [(False, 1), (True, 6)])
def test_a_graph_holds_one_cast_of_a_weight_that_is_used_many_times(checkpoints_itself, casts):
    model, batch = Unrolled(checkpoints_itself), (torch.randn(4, 16), torch.arange(4))
    step = BalancedStep(model, Classification(), torch.optim.SGD, [CPU], precision="bf16", graphs=True)
    with mock.patch.object(RecordedGraph, "replay", autospec=True, side_effect=RecordedGraph.replay) as replay:
        for _ in range(4):
            step(batch)
    ops = replay.call_args.args[0].ops
    cast = [args[0].data_ptr() for op, args, _, _ in ops if op is torch.ops.aten._to_copy.default]
    assert cast.count(model.layer.weight.data_ptr()) == casts


def under_the_callers_autocast(device, precision, graphs):
    """The caller uses the model too, before and after each step, and so shares torch's cache of cast weights."""
    torch.manual_seed(0)
    model, sgd = Unrolled().to(device), partial(torch.optim.SGD, lr=0.5)
    step = BalancedStep(model, Classification(), sgd, [device] * 2, precision=precision, graphs=graphs)
    for _ in range(8):
        x = torch.randn(4, 16, device=device)
        with torch.autocast(x.device.type, torch.bfloat16):
            model(x)
            step((x, torch.arange(4)))
            model(x)
    return model.state_dict()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_graph_shares_no_cast_weight_with_its_caller(precision):
    assert_same_state(*(under_the_callers_autocast(CPU, precision, graphs) for graphs in (True, False)), 1e-6)
