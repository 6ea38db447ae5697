"""`WholeBatchLoss` as the loss function of `BalancedStep` and of `net.loss`."""

import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from balanced import BalancedDataParallel, BalancedStep, WholeBatchLoss, along, whole
from balanced.utils.errors import ReplicaWarning, RunError, SettingError
from tests.support.coupled import PROBLEMS, SGD, SIZES, Towers, assert_same, embed, info_nce, pairs, plain_loop

CPUS = ["cpu"] * 3
TASK = WholeBatchLoss(embed, info_nce)


def towers(rows=12, **options):
    torch.manual_seed(0)
    return Towers(**options).double(), pairs(rows, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", ["info_nce", "dice", "queue"])
@pytest.mark.parametrize("options", [{"gpu0_bsz": 0}, {"split": [9, 0, 3], "accumulate": 2}, {"gpu0_bsz": "auto"}])
def test_balanced_step_is_exact_and_its_check_quiet(name, options):
    problem = PROBLEMS[name]
    model, batches = problem.build(SIZES)
    step = BalancedStep(model, WholeBatchLoss(problem.forward, problem.loss), SGD, CPUS, **options)
    step.check(batches[0])
    losses = [step(batch).item() for batch in batches]
    assert_same((model.state_dict(), [*losses, step.evaluate([batches[0]])["loss"]]), plain_loop(problem))


@pytest.mark.parametrize(("cap", "devices"), [(None, 3), (0, 3), (1, 2), (None, 1)])
@pytest.mark.parametrize("name", ["info_nce", "dice", "batchnorm"])
def test_net_loss_is_exact(name, cap, devices):
    problem = PROBLEMS[name]
    model, batches = problem.build(SIZES)
    net, losses = BalancedDataParallel(cap, model, CPUS[:devices]), []
    task, optimizer = WholeBatchLoss(problem.forward, problem.loss), SGD(net.parameters())
    for batch in batches:
        optimizer.zero_grad()
        (loss := net.loss(task, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        losses.append(net.eval().loss(task, batches[0]).item())
    assert_same((model.state_dict(), losses), plain_loop(problem))


def test_a_validation_batch_larger_than_the_split_has_one_loss():
    model, batch = towers(31)
    loss, count, metrics = TASK(model, batch)
    scores = BalancedStep(model, TASK, SGD, CPUS, split=[0, 5, 3]).evaluate([batch])
    assert scores == pytest.approx({"loss": loss.item() / count, "accuracy": metrics["accuracy"].item() / count})


def test_marks_and_another_batch_axis():
    def forward(model, shard):
        images, texts, shift = shard
        return model.image(images.T + shift), torch.stack([model.text(text[None])[0] for text in texts])

    (model, (images, texts)), shift = towers(5), torch.arange(5.0).double()
    loss, count, _ = TASK(model, (images + shift, texts))
    batch, task = (images.T, along(0, list(texts)), whole(shift)), WholeBatchLoss(forward, info_nce)
    assert BalancedDataParallel(1, model, CPUS, dim=1).loss(task, batch).item() == pytest.approx(loss.item() / count)
    assert BalancedStep(model, task, SGD, CPUS, accumulate=2, dim=1)(batch).item() == pytest.approx(loss.item() / count)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_scales_the_gradient_once(precision, accumulate):
    def moved(**options):
        model, (images, texts) = towers()
        before = nn.utils.parameters_to_vector(model.float().parameters()).detach()
        BalancedStep(model, TASK, partial(torch.optim.SGD, lr=1), CPUS, **options)((images.float(), texts))
        return nn.utils.parameters_to_vector(model.parameters()).detach() - before

    exact = moved()
    assert 0 < (moved(precision=precision, accumulate=accumulate) - exact).norm() < 0.05 * exact.norm()


def test_a_frozen_tower_and_a_loss_that_trains_alone():
    for frozen in ["text"], ["text", "image"]:
        (model, batch), (plain, _) = towers(), towers()
        for name in frozen:
            getattr(model, name).requires_grad_(False), getattr(plain, name).requires_grad_(False)
        BalancedStep(model, TASK, SGD, CPUS, 0, accumulate=2)(batch)
        (TASK(plain, batch)[0] / 12).backward()
        SGD(plain.parameters()).step()
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-9, atol=0)


def test_the_first_pass_keeps_only_the_features():
    def first_token(model, shard):
        tokens = model.image(shard[0])[:, None].repeat(1, 9, 1)
        storages.append(weakref.ref(tokens.untyped_storage()))
        return tokens[:, 0], model.text(shard[1])

    def loss(model, features):
        alive.extend(storage() is not None for storage in storages)
        return info_nce(model, features)

    (model, batch), storages, alive = towers(), [], []
    BalancedStep(model, WholeBatchLoss(first_token, loss), SGD, CPUS, accumulate=2)(batch)
    assert alive == [False] * 6


def test_a_second_pass_that_differs_is_named_once():
    def drifting(model, shard):
        calls.append(None)
        return embed(model, (shard[0] * len(calls), shard[1]))

    (model, batch), calls = towers(), []
    step = BalancedStep(model, WholeBatchLoss(drifting, info_nce), SGD, CPUS, accumulate=2)
    with pytest.warns(ReplicaWarning, match=r"another features\[0\] in its second pass"):
        step(batch)
    step(batch)


@pytest.mark.parametrize(
    "forward",
    [
        lambda model, shard: embed(model, (shard[0] - shard[0].mean(0), shard[1])),
        lambda model, shard: (*embed(model, shard), torch.arange(len(shard[0]))),
    ],
)
def test_the_check_names_a_forward_that_couples_samples(forward):
    model, batch = towers()
    with pytest.warns(UserWarning, match="forward of the WholeBatchLoss couples samples"):
        BalancedStep(model, WholeBatchLoss(forward, info_nce), SGD, CPUS).check(batch)
    BalancedStep(model, WholeBatchLoss(forward, info_nce), SGD, ["cpu"]).check(batch)


def test_the_check_of_an_ordinary_loss_that_couples_samples_points_here():
    model, batch = towers()
    with pytest.warns(UserWarning, match=r"balanced\.WholeBatchLoss: see docs/contrastive\.md"):
        BalancedStep(model, lambda model, shard: TASK(model, shard), SGD, CPUS).check(batch)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda model, shard: (*embed(model, shard), model.logit_scale), r"features\[2\] is a scalar"),
        (lambda model, shard: torch.cat(embed(model, shard)), r"features has the shape \[4, 4\] for 2 rows"),
        (lambda model, shard: {"ids": ["a"] * len(shard[0])}, r"features\['ids'\]\[0\] is a str"),
        (lambda model, shard: None, "returned none"),
        (lambda model, shard: shard[0] @ shard[0].T, r"features \[rows, 2\] for one shard and features \[rows, 5\]"),
    ],
)
def test_features_that_cannot_be_gathered_are_named(forward, message):
    (model, batch), task = towers(), WholeBatchLoss(forward, info_nce)
    with pytest.raises(RunError, match=message):
        BalancedStep(model, task, SGD, CPUS, 2)(batch)
    with pytest.raises(RunError, match=message):
        BalancedDataParallel(2, model, CPUS).loss(task, batch)


def test_what_cannot_work_is_refused():
    model, batch = towers()
    with pytest.raises(SettingError, match=r"forward='mine\.embed'.*_partial_"):
        WholeBatchLoss("mine.embed", info_nce)
    with pytest.raises(SettingError, match=r"uses device 0's image\.0\.weight"):
        BalancedStep(model, WholeBatchLoss(lambda _, shard: embed(model, shard), info_nce), SGD, CPUS)(batch)


def test_a_budget_that_the_loss_alone_exceeds_is_refused_by_name():
    def loss(model, z):
        return F.cross_entropy(z @ z.T, torch.arange(len(z)), reduction="sum"), len(z)

    task = WholeBatchLoss(lambda model, x: model(x), loss)
    step = BalancedStep(nn.Linear(4, 4), task, SGD, CPUS, "auto", memory_limit="4MiB")
    with pytest.raises(SettingError, match=r"loss of the WholeBatchLoss takes 1\d(\.\d)? MiB there for 1024 rows"):
        step(torch.randn(1024, 4))
