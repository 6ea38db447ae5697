"""What a forward pass writes to the model is reproduced as on one device, or named."""

import copy
import random
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from balanced import BalancedDataParallel, BalancedStep
from balanced.base_strategy import Setup
from balanced.core.split import Splitter
from balanced.strategies import BUILDERS
from tests.support.cpu_graphs import graphs_on_the_cpu
from tests.support.ranks import in_ranks
from tests.support.scenarios import assert_same_state
from tests.support.writing_layers import (
    CLOCK,
    WIDTH,
    WRITERS,
    InitialisesFromRows,
    MovesABuffer,
    Stashes,
    Teacher,
    build,
    random_model,
)

CPUS = ["cpu"] * 3
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
SIZES = (9, 9, 9, 9, 2, 9, 9, 7, 9, 9)


@pytest.fixture(autouse=True)
def fp64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def summed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


def train(how, writers, cap=None, sizes=SIZES, world=None, devices=CPUS, **options):
    """The trained weights, and the warnings."""
    torch.manual_seed(0)
    model, batches = build(writers), [(torch.randn(rows, WIDTH), torch.randint(3, (rows,))) for rows in sizes]
    if how == "step":
        step = BalancedStep(model, summed, SGD, devices, cap, **options)
    elif how == "ddp":
        splitter = Splitter(3, cap)
        strategy = BUILDERS["ddp"](Setup(model, summed, SGD, [torch.device("cpu")] * 3, splitter, world=world))

        def step(batch):
            rows = splitter.rows(size := len(batch[0]))[0][world.rank]
            strategy.train([part[rows] for part in batch] if rows.stop > rows.start else None, size)

    else:
        net = model if how == "plain" else BalancedDataParallel(cap, model, devices).to(devices[0])
        optimizer = SGD(model.parameters())

        def step(batch):
            optimizer.zero_grad()
            torch.div(*summed(net, [batch[0], batch[1].to(devices[0])])).backward()
            optimizer.step()

    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for CLOCK.step, batch in enumerate(batches):
            step(batch)
    if how == "ddp":
        strategy.close()
    return model.state_dict(), [str(each.message) for each in heard]


def assert_exact_or_named(result, writers, **options):
    (state, said), inexact = result, [(i, kind) for i, (kind, _) in enumerate(writers) if not kind.exact]
    if not inexact:
        assert not said
        assert_same_state(state, train("plain", writers, **options)[0])
    for position, kind in inexact:
        assert sum(f"model.{position}." in text and kind.word in text for text in said) == 1, (kind, said)


@pytest.mark.parametrize("cap", [None, 0, 1])
@pytest.mark.parametrize("how", ["wrapper", "step"])
@pytest.mark.parametrize("kind", WRITERS)
def test_each_writer(kind, how, cap):
    assert_exact_or_named(train(how, [(kind, 2)], cap), [(kind, 2)])


@pytest.mark.parametrize("seed", range(40))
def test_random_models(seed):
    draw, writers = random.Random(seed), random_model(seed)
    how, cap = draw.choice(["wrapper", "step"]), draw.choice([None, 0, 1, 2])
    sizes = (12, *(draw.choice([12, 12, 12, 12, 9, 7]) for _ in range(9)))
    assert_exact_or_named(train(how, writers, cap, sizes), writers, sizes=sizes)


RANKED = [([(kind, 1)], cap) for kind in WRITERS for cap in (0, 1)] + [(random_model(s), s % 3) for s in range(6)]


def on_every_rank(devices, world):
    torch.set_default_dtype(torch.float64)
    return [train("ddp", writers, cap, world=world) for writers, cap in RANKED]


def test_every_rank_holds_one_model():
    for (writers, _), *ranks in zip(RANKED, *in_ranks(on_every_rank, CPUS), strict=True):
        assert_exact_or_named(ranks[1], writers)
        for state, _ in ranks:
            assert_same_state(state, ranks[1][0], 0)


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [[0, 0, 0], ["cpu", 0, 0]])
@pytest.mark.parametrize("how", ["wrapper", "step"])
@pytest.mark.parametrize("name", ["HooksOnce", "Teacher", "Spectral", "Taps", "MovesABuffer", "MovesAnAttribute"])
def test_writers_on_a_gpu(name, how, devices):
    writers = [(kind, 2) for kind in WRITERS if kind.__name__ == name]
    if name == "MovesAnAttribute" and devices[0] == 0:
        pytest.skip("its plain tensor does not move to the GPU with the module")
    assert_exact_or_named(train(how, writers, 0, devices=devices), writers)


@pytest.mark.parametrize("cap", [0, 1])
def test_a_replayed_write_reaches_every_device(cap):
    writers, sizes = [(Teacher, 0)], (9,) * 12
    with graphs_on_the_cpu():
        result = train("step", writers, cap, sizes, graphs=True, recover=False)
    assert_exact_or_named(result, writers, sizes=sizes)


@pytest.mark.parametrize("how", ["wrapper", "step"])
@pytest.mark.parametrize("kind", [InitialisesFromRows, MovesABuffer])
def test_what_depends_on_the_rows_follows_the_largest_share(kind, how):
    model, x = kind(), torch.randn(8, WIDTH)
    expected = copy.deepcopy(model)
    expected(x[1:5])
    with pytest.warns(UserWarning, match=r"writes model\.state from its rows.*largest share"):
        if how == "wrapper":
            BalancedDataParallel(1, model, CPUS)(x)
        else:
            step = BalancedStep(model, lambda m, x: (m(x).sum(), len(x)), partial(SGD, lr=0), CPUS, 1)
            step(x)
    assert torch.equal(model.state, expected.state)


def test_an_attribute_that_holds_one_share_warns_when_it_is_used():
    net, x = BalancedDataParallel(1, Stashes(), CPUS), torch.randn(8, WIDTH)
    net(x)
    assert net.module.last.shape == (4, WIDTH) and type(copy.deepcopy(net.module).last) is torch.Tensor
    with pytest.warns(UserWarning, match=r"model\.mean is used after"):
        assert float(net.module.mean) == float(x[1:5].mean())


def test_a_penalty_that_forward_leaves_in_an_attribute_has_its_gradient():
    class Penalised(nn.Linear):
        def forward(self, x):
            self.penalty = self.weight.square().sum()
            return x

    net = BalancedDataParallel(0, Penalised(2, 2), CPUS)
    net(torch.randn(4, 2))
    net.module.penalty.backward()
    assert torch.equal(net.module.weight.grad, 2 * net.module.weight)


@pytest.mark.filterwarnings("ignore:model.hidden is used after")
def test_each_device_keeps_the_recurrent_state_of_its_own_rows():
    class Stateful(nn.RNNCell):
        hidden = None

        def forward(self, x):
            y = super().forward(x, self.hidden)
            self.hidden = y.detach()
            return y

    bare = Stateful(2, 3)
    step, optimizer = BalancedStep(copy.deepcopy(bare), summed, SGD, CPUS, 1), SGD(bare.parameters())
    for _ in range(3):
        step(batch := (torch.randn(8, 2), torch.randint(3, (8,))))
        optimizer.zero_grad()
        torch.div(*summed(bare, batch)).backward()
        optimizer.step()
    assert_same_state(step.module.state_dict(), bare.state_dict())


def test_a_write_in_each_micro_batch_is_named():
    _, said = train("step", [(Teacher, 0)], accumulate=2)
    assert len(said) == 1 and "model.0.teacher.weight in every micro-batch" in said[0]


def test_a_schedule_in_an_attribute_is_named_if_each_micro_batch_advances_it():
    def annealed(model, batch):
        model.temperature *= 0.9
        return summed(model, batch)

    model = nn.Linear(2, 3)
    model.temperature = 1.0
    with pytest.warns(UserWarning, match=r"model\.temperature in every micro-batch"):
        BalancedStep(model, annealed, SGD, CPUS, accumulate=2)((torch.randn(12, 2), torch.randint(3, (12,))))


@pytest.mark.parametrize("setting", ["momentum", "training"])
def test_batchnorm_that_is_changed_for_one_call_is_named(setting):
    def changing(model, batch):
        before, _ = getattr(model, setting), setattr(model, setting, {"momentum": 0.0, "training": True}[setting])
        result = summed(model, batch)
        setattr(model, setting, before)
        return result

    step = BalancedStep(nn.BatchNorm1d(3).train(setting == "momentum"), changing, SGD, CPUS)
    with pytest.warns(UserWarning, match="switches BatchNorm"):
        step((torch.randn(12, 3), torch.randint(3, (12,))))


def test_clipping_through_data_between_steps_is_followed():
    bare = nn.Linear(2, 3)
    step, optimizer = BalancedStep(copy.deepcopy(bare), summed, SGD, CPUS, 1), SGD(bare.parameters())
    for _ in range(9):
        step(batch := (torch.randn(8, 2), torch.randint(3, (8,))))
        optimizer.zero_grad()
        torch.div(*summed(bare, batch)).backward()
        optimizer.step()
        for model in bare, step.module:
            model.weight.data.clamp_(-0.1, 0.1)
    assert_same_state(step.module.state_dict(), bare.state_dict())


def test_a_late_write_through_data_is_named_by_the_next_evaluation():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 3))
    step, batch = BalancedStep(model, summed, SGD, CPUS), (torch.randn(8, 2), torch.randint(3, (8,)))
    for number in range(8):
        model[0].bias.data.add_(number == 6)
        step(batch)
    with pytest.warns(UserWarning, match=r"model\.0\.bias changed between steps.*refresh"):
        loss = step.evaluate([batch])["loss"]
    assert loss == pytest.approx(F.cross_entropy(model(batch[0]), batch[1]).item(), rel=1e-12)


def test_a_model_that_writes_nothing_is_not_read_in_steady_steps():
    class Sums(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func is torch.ops.aten.view.dtype
            return func(*args, **(kwargs or {}))

    model, batch = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), (torch.randn(8, 2), torch.randint(3, (8,)))
    net, counts = BalancedDataParallel(1, copy.deepcopy(model), CPUS), []
    step = BalancedStep(model, summed, SGD, CPUS)
    for _ in range(7):
        with Sums() as seen:
            step(batch), net(batch[0])
        counts.append(seen.count)
    assert counts[0] > 0 and counts[4:] == [0, 0, 0]


def test_zero_grad_inside_forward_warns():
    class Zeroing(nn.Linear):
        def forward(self, x):
            self.zero_grad()
            return x

    with pytest.warns(UserWarning, match=r"zero_grad\(\)|\.grad attribute") as heard:
        BalancedDataParallel(1, Zeroing(2, 2), CPUS)(torch.randn(6, 2))
    assert any("zero_grad" in str(each.message) for each in heard)
