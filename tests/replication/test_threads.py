"""Replicas that run at the same time, as on separate GPUs, beside what torch keeps for the whole process."""

import copy
import threading
import time
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from balanced import BalancedDataParallel, BalancedStep
from benchmarks import links
from tests.support import spies
from tests.support.cpu_graphs import graphs_on_the_cpu
from tests.support.processes import DEADLINE_S
from tests.support.scenarios import assert_same_state

SGD = partial(torch.optim.SGD, lr=0.01)
LISTS = [
    pytest.param(["cpu"] * 3, id="cpu"),
    pytest.param(["cuda:0"] * 3, id="gpu", marks=pytest.mark.gpu),
    pytest.param(["cuda:0", "cpu"], id="mixed", marks=pytest.mark.gpu),
]


def squares(model, x):
    return model(x).square().sum(), len(x)


def plain_steps(model, batches):
    for x in batches:
        model.zero_grad()
        (squares(model, x)[0] / len(x)).backward()
        SGD(model.parameters()).step()
    return model.state_dict()


class Noisy(nn.Linear):
    """It draws from the CPU's generator wherever it runs, and pauses where a race would do harm."""

    def __init__(self, reentrant):
        super().__init__(4, 4, dtype=torch.float64)
        self.reentrant = reentrant

    def block(self, x):
        time.sleep(0.002)
        return (x * torch.rand([]).item()).sin()

    def forward(self, x):
        x = F.linear(x, self.weight, self.bias)
        return self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)


def noisy_training(entry, devices, reentrant):
    torch.manual_seed(0)
    model, batches = nn.Sequential(Noisy(reentrant), Noisy(reentrant)), torch.randn(6, 9, 4, dtype=torch.float64)
    if entry == "wrapper":
        plain_steps(BalancedDataParallel(None, model.to(devices[0]), devices), batches)
    else:
        step = BalancedStep(model, squares, SGD, devices)
        for x in batches:
            step(x)
    return model.state_dict()


@pytest.mark.parametrize("devices", LISTS)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("entry", ["wrapper", "step"])
def test_draws_on_the_cpu_follow_the_seed_and_are_recomputed_alike(entry, reentrant, devices):
    expected = noisy_training(entry, devices, None)
    with links.threads():
        assert_same_state(noisy_training(entry, devices, reentrant), expected)


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("devices", LISTS)
def test_batchnorm_is_recomputed_side_by_side_and_afterwards_in_turns(devices):
    torch.manual_seed(0)
    model = Recomputed(nn.Linear(4, 4), nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 4)).double()
    batches = torch.randn(2, 9, 4, dtype=torch.float64)
    expected = plain_steps(copy.deepcopy(model), batches)
    for threads in links.threads(), nullcontext():
        with threads:
            step = BalancedStep(trained := copy.deepcopy(model), squares, SGD, devices)
            for x in batches:
                step(x)
        assert_same_state(trained.state_dict(), expected)


@pytest.mark.gpu
def test_forward_passes_that_draw_nothing_on_the_cpu_run_at_the_same_time():
    def loss_fn(model, x):
        if warm:
            together.wait()
        return squares(model, x)

    together, warm = threading.Barrier(2, timeout=DEADLINE_S), False
    with links.threads():
        step = BalancedStep(nn.Linear(4, 4), loss_fn, SGD, [0, 0])
        step(torch.ones(4, 4))
        warm = True
        step(torch.ones(4, 4))
    assert not together.broken


class Overlaps:
    """Counts the times that one thread was in a pass while another was in a `section`."""

    def __init__(self):
        self.count = self.sections = 0
        self._inside = set()

    def _linger(self, grad=None):
        for _ in range(10):
            self.count += bool(self._inside - {threading.get_ident()})
            time.sleep(0.003)

    def loss(self, model, x):
        self._linger()
        (y := model(x)).register_hook(self._linger)
        return y.square().sum(), len(x)

    @contextmanager
    def section(self):
        self.sections += 1
        self._inside.add(threading.get_ident())
        time.sleep(0.03)
        yield
        self._inside.remove(threading.get_ident())


@pytest.mark.parametrize("devices", LISTS)
def test_no_replica_runs_while_another_compiles(devices):
    """Tracing patches `nn.Module` for all threads. Device 0 keeps its shape, and the others' changes."""

    def backend(graph, inputs):
        with overlaps.section():
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    overlaps = Overlaps()
    compiled = torch.compile(lambda model, x: model(x), backend=backend, dynamic=False)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).double()
    batches = [torch.randn(rows, 4, dtype=torch.float64) for rows in (7, 7, 11)]
    expected = plain_steps(copy.deepcopy(model), batches)
    with links.threads():
        step = BalancedStep(model, lambda m, x: overlaps.loss(partial(compiled, m), x), SGD, devices, 2)
        for x in batches:
            step(x)
    torch.compiler.reset()
    assert overlaps.sections >= 2 and not overlaps.count
    assert_same_state(model.state_dict(), expected)


@pytest.mark.parametrize("devices", LISTS)
def test_no_replica_runs_while_another_captures(devices):
    """A capture makes host waits an error in every thread. Device 0 captures its shape while the others' is new."""

    overlaps = Overlaps()
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Linear(4, 2)).double()
    batches = [torch.randn(rows, 4, dtype=torch.float64) for rows in (8, 10, 12)]
    expected = plain_steps(copy.deepcopy(model), batches)
    with (
        links.threads(),
        graphs_on_the_cpu() if devices[0] == "cpu" else nullcontext(),
        spies.around_captures(overlaps.section),
    ):
        step = BalancedStep(model, overlaps.loss, SGD, devices, 2, graphs=True, recover=False)
        for x in batches:
            step(x)
    assert overlaps.sections and not overlaps.count
    assert_same_state(model.state_dict(), expected)


@pytest.mark.gpu
def test_a_batch_is_copied_after_the_work_of_the_callers_stream():
    model, batches = nn.Linear(4, 4).double(), torch.randn(3, 6, 4, dtype=torch.float64)
    expected, sources = plain_steps(copy.deepcopy(model), batches), batches.cuda()
    step, x = BalancedStep(model, squares, SGD, ["cuda:0", "cpu"]), torch.zeros_like(sources[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for source in sources:
            torch.cuda._sleep(400_000_000)
            step(x.copy_(source))
    torch.cuda.synchronize()
    assert_same_state(model.state_dict(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=pytest.mark.two_gpus)])
def test_the_wrappers_gradients_arrive_on_the_stream_of_their_weights(other):
    """torch warns if they do not. With one GPU, a forward pass on a side stream shows it."""
    model, x = nn.Linear(4, 4).double(), torch.randn(6, 4, dtype=torch.float64)
    expected = torch.autograd.grad(squares(model, x)[0], model.weight)[0]
    net = BalancedDataParallel(0, model.cuda(), ["cuda:0", other])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        loss = squares(net, x)[0]
    torch.cuda.synchronize()
    torch.set_warn_always(True)
    try:
        loss.backward()
    finally:
        torch.set_warn_always(False)
    torch.testing.assert_close(model.weight.grad.cpu(), expected)
