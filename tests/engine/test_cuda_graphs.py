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
from balanced.utils import torch_internals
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

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        for _ in range(6):
            x = self.layer(x).tanh()
        return x


def test_a_graph_holds_one_cast_of_a_weight_that_is_used_many_times():
    model, batch = Unrolled(), (torch.randn(4, 16), torch.arange(4))
    step = BalancedStep(model, Classification(), torch.optim.SGD, [CPU], precision="bf16", graphs=True)
    with mock.patch.object(RecordedGraph, "replay", autospec=True, side_effect=RecordedGraph.replay) as replay:
        for _ in range(4):
            step(batch)
    cast = [args[0] for op, args, _, _ in replay.call_args.args[0].ops if op is torch.ops.aten._to_copy.default]
    assert [each.data_ptr() for each in cast].count(model.layer.weight.data_ptr()) == 1


def test_a_graph_keeps_no_cast_of_a_weight_that_is_used_once():
    """A model that checkpoints its blocks could not free it."""

    def loss_fn(model, batch):
        cached.append(torch.is_autocast_cache_enabled())
        return Classification()(model, batch)

    cached, batch = [], (torch.randn(4, 16), torch.arange(4))
    step = BalancedStep(nn.Linear(16, 16), loss_fn, torch.optim.SGD, [CPU], precision="bf16", graphs=True)
    for _ in range(3):
        cached.clear()
        step(batch)
    assert cached == [False]


def test_compiled_code_is_not_compiled_anew_for_the_cache_of_casts():
    loss_fn, batch = torch.compile(summed_loss, backend="aot_eager"), (torch.randn(4, 16), torch.arange(4))
    step = BalancedStep(nn.Linear(16, 16), loss_fn, torch.optim.SGD, [CPU], precision="bf16", graphs=True)
    before = torch_internals.graphs_compiled()
    for _ in range(4):
        step(batch)
    assert torch_internals.graphs_compiled() == before + 1


def under_the_callers_autocast(device, precision, graphs):
    """The weights, and what the caller's own calls of the model give. With `graphs` None, from a plain loop."""
    torch.manual_seed(0)
    model, sgd, outputs = Unrolled().to(device), partial(torch.optim.SGD, lr=0.5), {}
    batches = [(torch.randn(4, 16, device=device), torch.arange(4, device=device)) for _ in range(8)]

    def plain_step(batch):
        model.zero_grad()
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()
        sgd(model.parameters()).step()
        torch.clear_autocast_cache()

    options = {"precision": precision, "graphs": graphs}
    step = plain_step if graphs is None else BalancedStep(model, summed_loss, sgd, [device], **options)
    with torch.autocast(device.type, torch.bfloat16):
        for number, batch in enumerate(batches):
            step(batch)
            outputs[str(number)] = model(batch[0]).detach().float()
    return model.state_dict() | outputs


def summed_loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("graphs", [False, True, "auto"])
def test_a_step_shares_no_cast_weight_with_its_caller(precision, graphs):
    assert_same_state(*(under_the_callers_autocast(CPU, precision, each) for each in (graphs, None)), 1e-6)
