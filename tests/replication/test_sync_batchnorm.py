"""SyncBatchNorm's kernels and turns, in the wrapper and in the engine, against torch's layer on one device."""

import copy
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from balanced import BalancedDataParallel, BalancedStep
from balanced.replication import parallel_apply
from balanced.replication.sync_batchnorm.kernels import opened, pooled_message
from benchmarks import links
from tests.support.cpu_graphs import graphs_on_the_cpu
from tests.support.processes import DEADLINE_S
from tests.support.scenarios import assert_same_state

SGD = partial(torch.optim.SGD, lr=0.1)
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
ENTRIES = ["wrapper", "step"]


def sines(model, x):
    return model(x).sin().sum(dtype=torch.promote_types(x.dtype, torch.float32)), len(x)


def trained(entry, model, batches, loss_fn=sines):
    """The state after a step on each batch, on one device or on three that are taken for separate ones."""
    model, devices = copy.deepcopy(model), [batches.device] * 3
    with links.threads():
        if entry == "step":
            step = BalancedStep(model, loss_fn, SGD, devices, 1)
            for x in batches:
                step(x)
            return model.state_dict()
        net = BalancedDataParallel(1, model, devices)
        for x in batches:
            model.zero_grad()
            (net.loss(loss_fn, x) if entry == "wrapper" else loss_fn(model, x)[0] / len(x)).backward()
            SGD(model.parameters()).step()
    return model.state_dict()


class Applies(nn.Module):
    def __init__(self, function, norm):
        super().__init__()
        self.function, self.norm, self.scale = function, norm, nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.function(self.norm, x * self.scale)


def all_ops_saved(norm, x):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: True)
    return checkpoint(lambda x: norm(x).tanh(), x, use_reentrant=False, context_fn=contexts)


UNTRACKED = partial(nn.BatchNorm2d, 4, track_running_stats=False)
CASES = {
    "channels last": (lambda norm, x: norm(x.contiguous(memory_format=torch.channels_last)), nn.BatchNorm2d(4)),
    "strided": (lambda norm, x: norm(x[..., ::2]).mT, nn.BatchNorm2d(4, eps=0.3, momentum=None)),
    "no length axis": (lambda norm, x: norm(x[:, :, 0, 0]), nn.BatchNorm1d(4, affine=False)),
    "by keyword": (lambda norm, x: norm(input=x), nn.BatchNorm2d(4)),
    "constant channel": (lambda norm, x: norm(x * torch.arange(4, device=x.device).view(4, 1, 1)), nn.BatchNorm2d(4)),
    "far from zero": (lambda norm, x: norm(x + 1e4), nn.BatchNorm2d(4)),
    "no rows on device 0": (lambda norm, x: norm(x[x[:, 0, 0, 0] < 50]), nn.BatchNorm2d(4)),
    "checkpointed": (lambda norm, x: checkpoint(lambda x: norm(norm(x).tanh()), x, use_reentrant=False), UNTRACKED()),
    "all ops saved": (all_ops_saved, UNTRACKED()),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_on_one_device(name, entry, device):
    torch.manual_seed(0)
    model, batches = Applies(*copy.deepcopy(CASES[name])).double().to(device), torch.randn(2, 7, 4, 3, 3).double()
    batches[:, 0, 0, 0, 0] = 100
    batches = batches.to(device)
    assert_same_state(trained(entry, model, batches), trained("plain", model, batches), 1e-8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("affine", [False, True])
def test_inputs_in_bf16(affine, layout, entry, device):
    """bf16 cannot hold these counts, and the shares' means differ."""
    torch.manual_seed(0)
    model = Applies(lambda norm, x: norm(x.to(torch.bfloat16, memory_format=layout)), nn.BatchNorm2d(4, affine=affine))
    batches = (torch.randn(1, 7, 4, 17, 17) + torch.arange(7.0).view(7, 1, 1, 1)).to(device)
    got, expected = (trained(each, model.to(device), batches) for each in (entry, "plain"))
    for name in expected.keys() - {"scale"}:
        torch.testing.assert_close(got[name], expected[name], rtol=1e-5 if "running" in name else 2e-2, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_idle_replicas_and_counts_beyond_32_bits(device):
    rows = [[0, 0, 0], [1, 1, 2**31], [0, 0, 0], [3, 1, 2**31]]
    mean, invstd, count = opened(pooled_message(torch.tensor(rows, dtype=torch.float32, device=device)))
    assert [mean.item(), invstd.item(), count.item()] == pytest.approx([2, 0.5**0.5, 2**32])


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("norm", "words"), [(nn.BatchNorm1d(3), r"3 channels got an input of shape \[\d, 4\]"), (nn.BatchNorm2d(4), "4D")]
)
def test_an_input_of_the_wrong_shape_is_refused(entry, norm, words):
    with pytest.raises((RuntimeError, ValueError), match=words):
        trained(entry, norm, torch.randn(1, 7, 4))


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_replica_that_waits_does_not_keep_the_others_waiting(entry, monkeypatch):
    def loss_fn(model, x):
        x = model(x)
        together.wait()
        return sines(model, x)

    monkeypatch.setattr("balanced.replication.rng.ReplicaRng._switch_cpu", lambda *_: None)
    together = threading.Barrier(3, timeout=DEADLINE_S)
    model, batches = nn.BatchNorm1d(4).double(), torch.randn(2, 7, 4, dtype=torch.float64)
    expected = trained("plain", model, batches, lambda model, x: sines(model, model(x)))
    assert_same_state(trained(entry, model, batches, loss_fn), expected)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(("training", "lines"), [(True, 1), (False, 0)])
def test_a_long_run_is_told_once_how_to_be_faster(training, lines, entry, monkeypatch, caplog):
    monkeypatch.setattr(parallel_apply, "_LAUNCH_BOUND", "cpu")
    trained(entry, nn.BatchNorm1d(4).train(training), torch.randn(60, 7, 4))
    assert caplog.text.count("slower than nn.DataParallel") == caplog.text.count("batchnorm=local") == lines


def test_a_run_with_graphs_is_not_told_so_for_its_eager_passes(monkeypatch, caplog):
    monkeypatch.setattr(parallel_apply, "_LAUNCH_BOUND", "cpu")
    monkeypatch.setattr(parallel_apply, "_ADVISE_AFTER", 1)
    with graphs_on_the_cpu():
        BalancedStep(nn.BatchNorm1d(4), sines, SGD, ["cpu"] * 2, graphs=True, recover=False)(torch.randn(7, 4))
    assert "DataParallel" not in caplog.text
