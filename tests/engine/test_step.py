"""`BalancedStep` against a plain loop."""

import copy
import io
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from balanced import BalancedDataParallel, BalancedStep
from tests.support import bugs
from tests.support.planted import out_of_memory
from tests.support.scenarios import assert_same_state
from tests.support.small_step import ADAMW, CPUS, assert_steps_alike, batches, loss_fn, make_model, pair, plain_step


class Signs(optim.Optimizer):
    """A user's optimizer: it needs whole tensors, counts in its groups and assigns to `.data`."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1, "count": 0})

    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                p.data = p.data - group["lr"] / group["count"] * p.grad / p.grad.norm()
        return loss


EVERY = [kind for kind in vars(optim).values() if isinstance(kind, type) and issubclass(kind, optim.Optimizer)]
OPTIMIZERS = [kind for kind in EVERY if kind not in (optim.Optimizer, optim.SparseAdam, optim.LBFGS, optim.Muon)]


@pytest.mark.parametrize("kind", [*OPTIMIZERS, partial(optim.LBFGS, max_iter=2), Signs], ids=str)
def test_any_optimizer_and_its_state(kind):
    bare, optimizer, step = pair(kind)
    assert_steps_alike(bare, optimizer, step, batches(3))
    torch.testing.assert_close(step.optimizer.state_dict(), optimizer.state_dict(), rtol=1e-8, atol=1e-14)


def test_muon_gets_whole_matrices():
    bare, optimizer, step = pair(optim.Muon, bias=False)
    for batch in batches(2):
        step(batch), plain_step(bare, optimizer, batch)
    assert_same_state(step.module.state_dict(), bare.state_dict(), 1e-3)  # Muon works in bf16


def test_sparse_adam():
    bare = nn.EmbeddingBag(9, 4, sparse=True).double()
    step, optimizer = (
        BalancedStep(copy.deepcopy(bare), loss_fn, optim.SparseAdam, CPUS, 0),
        optim.SparseAdam([bare.weight]),
    )
    assert_steps_alike(bare, optimizer, step, [(torch.randint(9, (4, 2)), torch.arange(4)) for _ in range(3)])


def test_a_scheduler_that_also_moves_momentum():
    bare, optimizer, step = pair()
    schedulers = [optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=8) for each in (optimizer, step.optimizer)]
    for batch in batches(6):
        assert_steps_alike(bare, optimizer, step, [batch])
        for scheduler in schedulers:
            scheduler.step()


def test_metrics_and_evaluation_count_each_sample_once():
    bare, optimizer, step = pair()
    assert_steps_alike(bare, optimizer, step, batches(2))
    assert set(step.metrics) == {"loss", "hit", "odd"}
    [(x, y)] = batches(1, rows=101)
    logits = bare.eval()(x)
    hits = (logits.argmax(1) == y).double()
    expected = {
        "loss": F.cross_entropy(logits, y).item(),
        "hit": hits.mean().item(),
        "odd": hits[y % 2 == 1].mean().item(),
    }
    assert step.evaluate(list(zip(x.split(10), y.split(10), strict=True))) == pytest.approx(expected, rel=1e-9)
    assert step.evaluate((x, y)) == pytest.approx(expected, rel=1e-9)
    assert step.module.training


@pytest.mark.parametrize("devices", [["cpu"], ["cpu"] * 4])
def test_state_loads_on_other_devices(devices):
    bare, optimizer, first = pair()
    data = batches(4)
    assert_steps_alike(bare, optimizer, first, data[:2])
    torch.save(first.state_dict(), saved := io.BytesIO())
    saved.seek(0)
    second = BalancedStep(make_model(), loss_fn, partial(optim.AdamW, lr=5), devices)
    second.load_state_dict(torch.load(saved, weights_only=True))
    assert_steps_alike(bare, optimizer, second, data[2:])
    with pytest.raises(ValueError, match="format 2"):
        second.load_state_dict({"format": 2})


def _clamp(model, _):
    with torch.no_grad():
        model[0].weight.clamp_(-0.1, 0.1)


def _new_head(model, optimizer):
    torch.manual_seed(3)
    model.append(nn.Linear(4, 4).double())
    optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.05})


CHANGES = {
    "weights": _clamp,
    "loaded weights": lambda model, _: model.load_state_dict(make_model().state_dict()),
    "frozen": lambda model, _: model[0].requires_grad_(False),
    "mode": lambda model, _: model[2].eval(),
    "attribute": lambda model, _: setattr(model[2], "eps", 0.5),
    "hook": lambda model, _: model[1].register_forward_hook(lambda _, args, out: 2 * out),
    "hook removed": lambda model, _: model.handle.remove(),
    "list": lambda model, _: model.factors.append(2.0),
    "object": lambda model, _: setattr(model.settings, "shift", 0.5),
    "tensor in place": lambda model, _: model.settings.table.add_(1),
    "order": lambda model, _: model._modules.update({key: model._modules.pop(key) for key in "213"}),
    "class": lambda model, _: setattr(model[1], "__class__", nn.Sigmoid),
    "layer": _new_head,
    "zero_grad": lambda model, optimizer: (model.zero_grad(), optimizer.zero_grad()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_to_the_module_between_steps_reach_every_device(name):
    bare, optimizer, step = pair()
    for model in bare, step.module:
        model.factors, model.settings = [1.5], SimpleNamespace(shift=0.0, table=torch.ones(4))
        model.handle = model.register_forward_hook(
            lambda own, args, out: out * math.prod(own.factors) * (own.settings.table + own.settings.shift)
        )
    assert_steps_alike(bare, optimizer, step, batches(6))
    CHANGES[name](bare, optimizer), CHANGES[name](step.module, step.optimizer)
    assert_steps_alike(bare, optimizer, step, batches(2))


def test_refresh_after_a_change_through_data():
    bare, optimizer, step = pair()
    for model in bare, step.module:
        model[0].weight.data.mul_(2)
    step.refresh()
    assert_steps_alike(bare, optimizer, step, batches(2))


def test_a_batch_with_nothing_to_count_gives_no_nan():
    step = BalancedStep(make_model(), lambda m, s: (m(s[0]).sum() * 0, 0), ADAMW, CPUS)
    assert float(step(batches(1)[0])) == 0
    assert all(weight.isfinite().all() for weight in step.module.parameters())


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32(precision):
    dtypes = set()

    def noting(model, shard):
        dtypes.add(model[0](shard[0]).dtype)
        return loss_fn(model, shard)

    bare = make_model().float()
    sgd = partial(optim.SGD, lr=0.1)
    step, optimizer = (
        BalancedStep(copy.deepcopy(bare), noting, sgd, CPUS, 1, precision=precision),
        sgd(bare.parameters()),
    )
    for x, y in batches(4):
        assert float(step((x.float(), y))) == pytest.approx(plain_step(bare, optimizer, (x.float(), y)), rel=0.02)
    assert dtypes == {torch.bfloat16 if precision == "bf16" else torch.float16}
    assert_same_state({"w": step.module[0].weight}, {"w": bare[0].weight}, 0.02)


def test_fp16_skips_a_step_that_overflows_and_lowers_the_scale():
    model = nn.Linear(1, 1, bias=False)
    before = model.weight.item()
    step = BalancedStep(
        model, lambda m, x: (m(x).float().sum(), len(x)), partial(optim.SGD, lr=1), CPUS, precision="fp16"
    )
    step(torch.full((3, 1), 1000.0))
    assert model.weight.item() == before
    step(torch.full((3, 1), 1000.0))
    assert model.weight.item() == pytest.approx(before - 1000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu0_bsz": 1.5}, "gpu0_bsz=1.5"),
        ({"split": [4, 5]}, "2 shares for 3 devices"),
        ({"split": [1, 1, 1]}, "sums to 3, but this batch has 9"),
        ({"split": [3, 3, 3], "gpu0_bsz": 1}, "only one"),
        ({"split": [3, 3, 3], "gpu0_bsz": "auto"}, "only one"),
        ({"gpu0_bsz": "Auto"}, "'auto' to plan it"),
        ({"precision": "int8"}, "precision='int8'"),
        ({"clip_norm": 0}, "clip_norm=0"),
        ({"accumulate": 0}, "accumulate=0"),
        ({"optimizer": optim.SGD(make_model().parameters())}, "must be a function"),
        ({"optimizer": lambda _: optim.SGD(make_model().parameters())}, "not the module's"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        BalancedStep(make_model(), loss_fn, **{"optimizer": ADAMW, "devices": CPUS} | options)(batches(1)[0])


@pytest.mark.parametrize("cap", [0, 1])
def test_a_loss_that_uses_the_outer_model_is_refused_before_any_update(cap):
    model = make_model()
    step = BalancedStep(model, lambda own, shard: loss_fn(lambda x: model[3](own[:3](x)), shard), ADAMW, CPUS, cap)
    with pytest.raises(ValueError, match=r"device 0's 3\.weight"):
        step(batches(1)[0])
    assert torch.equal(model[0].weight, make_model()[0].weight)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_gradient_hook_is_refused_until_it_is_removed(register):
    bare, optimizer, step = pair()
    hook = getattr(step.module[0].weight, register)(lambda _: None)
    with pytest.raises(ValueError, match="gradient hook"):
        step(batches(1)[0])
    hook.remove()
    assert_steps_alike(bare, optimizer, step, batches(1))


def test_one_batch_as_a_list_is_not_evaluated_as_many():
    *_, step = pair()
    step(batch := list(batches(1)[0]))
    with pytest.raises(ValueError, match=r"pass \[batch\]"):
        step.evaluate(batch)


def test_the_module_must_be_a_bare_one():
    with pytest.raises(ValueError, match="already a BalancedDataParallel"):
        BalancedStep(BalancedDataParallel(1, make_model(), CPUS), loss_fn, ADAMW, CPUS)
    with pytest.raises(ValueError, match=r"not an nn\.Module"):
        BalancedStep(loss_fn, make_model(), ADAMW, CPUS)


class Averaging(nn.Linear):
    def forward(self, x):
        self.calls = self.calls + 1
        if len(x) > 2:
            out_of_memory()
        return super().forward(x)


def test_a_redone_step_does_not_count_twice_in_a_reassigned_buffer():
    step = BalancedStep(Averaging(5, 4).double(), loss_fn, ADAMW, CPUS)
    step.module.register_buffer("calls", torch.tensor(0))
    step(batches(1, rows=12)[0])
    assert step.module.calls == 2  # micro-batches


def test_a_second_derivative_through_whole_batch_batchnorm_names_the_way_out():
    def penalty(model, shard):
        x = shard[0].requires_grad_()
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square().sum(), len(x)

    with pytest.raises(RuntimeError, match=r"create_graph=True.*BalancedDataParallel"):
        BalancedStep(make_model(), penalty, ADAMW, CPUS)(batches(1)[0])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripted_batchnorm_gives_a_warning():
    model = torch.jit.script(make_model())
    with pytest.warns(UserWarning, match=r"model\.2 is BatchNorm inside TorchScript"):
        BalancedStep(model, loss_fn, ADAMW, CPUS)
    with pytest.warns(UserWarning, match="unscripted"):
        BalancedDataParallel(1, model, CPUS)


def test_a_buffer_made_in_a_pass_that_runs_out_of_memory_reaches_every_device():
    def loss_fn(model, x):
        if not hasattr(model, "table"):
            model.register_buffer("table", torch.ones(3, dtype=x.dtype))
        if len(x) > 2:
            raise torch.OutOfMemoryError
        return (model(x) * model.table).sum(), len(x)

    model, x = nn.Linear(3, 3).double(), torch.randn(8, 3, dtype=torch.float64)
    expected = model.weight.detach() - x.mean(0)
    BalancedStep(model, loss_fn, partial(torch.optim.SGD, lr=1), ["cpu"] * 2)(x)
    torch.testing.assert_close(model.weight.detach(), expected)


@pytest.mark.parametrize("interlude", ["a failed step", "a refresh"])
def test_an_attribute_reaches_every_device_after(interlude):
    model, x = nn.Identity(), torch.ones(4, 1)
    model.weight, model.factor = nn.Parameter(torch.ones(())), 1
    step = BalancedStep(model, lambda m, x: (m.factor * m.weight * x.sum(), len(x)), torch.optim.SGD, ["cpu"] * 2)
    model.factor = 5
    if interlude == "a refresh":
        step.refresh()
        model.factor = 1
    else:
        with bugs.updating_replicas_raises(ZeroDivisionError), pytest.raises(ZeroDivisionError):
            step(x)
    assert float(step(x)) == model.factor
