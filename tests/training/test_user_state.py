"""State that a user's optimizer, task, model or dataset keeps for itself: it is kept as on one device, or named."""

import dataclasses
import itertools
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from balanced.checks.rollback import Rollback
from balanced.core.batch import cut
from balanced.training.checkpoint import fingerprint
from balanced.training.loading.source import Source
from tests.support import collated
from tests.support.planted import Net, Rows, job
from tests.support.scenarios import assert_same_state

DDP = "parallel=ddp", "parallel.devices=[cpu,cpu]"


@pytest.fixture
def mine(tmp_path):
    """Arguments for a short job in which these groups are this module's classes."""

    (tmp_path / "conf").mkdir()

    def arguments(*overrides, **groups):
        settings = ["trainer.precision=fp64", "trainer.epochs=1", "scheduler=none", *overrides]
        for group, name in groups.items():
            more = ", lr: 0.05" * (group == "optimizer")
            settings.append(f"{group}=mine")
            (tmp_path / "conf" / group).mkdir(exist_ok=True)
            (tmp_path / "conf" / group / "mine.yaml").write_text(f"{{_target_: {__name__}.{name}{more}}}")
        return job(f"hydra.searchpath=[{tmp_path / 'conf'}]", *settings)

    return arguments


def log_of(run):
    return "".join(path.read_text() for path in run.folder.glob("*.log"))


class Both(torch.optim.Optimizer):
    def __init__(self, params, lr):
        self.inner = torch.optim.SGD(params[::2], lr, momentum=0.9), torch.optim.AdamW(params[1::2], lr)
        super().__init__([group for each in self.inner for group in each.param_groups], {"lr": lr})

    def step(self, closure=None):
        for each in self.inner:
            each.step()
        for group in self.param_groups:  # which reaches the inner ones only while they share the groups
            group["lr"] *= 0.9


class WithExtraKey(Both):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        self.param_groups[0]["lr"] = 0.1 / self.steps
        super().step()

    def state_dict(self):
        return super().state_dict() | {"steps": self.steps}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.steps = state["steps"]


class OwnFormat(Both):
    def state_dict(self):
        return {"inner": [each.state_dict() for each in self.inner]}

    def load_state_dict(self, state):
        for each, saved in zip(self.inner, state["inner"], strict=True):
            each.load_state_dict(saved)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3, dtype=torch.float64))

    def forward(self, model, batch):
        logits = model(batch[0])
        loss = F.cross_entropy(logits - self.centre, batch[1], reduction="sum")
        if model.training:
            self.centre = (self.centre + logits.detach().mean(0)) / 2
        return loss, len(logits)


class WarmingUp:
    calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return F.cross_entropy(model(batch[0]) * self.calls, batch[1], reduction="sum"), len(batch[1])


class Exiting:
    def __call__(self, model, batch):
        if not model.training:
            raise SystemExit(0)
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


@pytest.mark.parametrize(
    ("strategy", "groups"),
    [
        ("single", {"optimizer": "Both", "task": "Centred"}),
        ("balanced", {"optimizer": "WithExtraKey"}),
        ("balanced", {"optimizer": "OwnFormat"}),
    ],
)
def test_a_resume_keeps_the_state_of_inner_optimizers_and_of_the_task(train, mine, strategy, groups):
    settings = mine(f"parallel={strategy}", "trainer.check=false", **groups)
    whole, parted = train(*settings, "trainer.epochs=2"), train(*settings)
    train(f"resume={parted.folder}", "trainer.epochs=2")
    assert_same_state(parted.weights, whole.weights, 0)


@pytest.mark.parametrize(("task", "name"), [("Centred", "task.centre"), ("WarmingUp", "task.calls")])
def test_state_that_the_task_writes_is_named(train, mine, task, name):
    run = train(*mine("trainer.max_steps=1", task=task))
    assert f"The task writes {name} at each call, and is called 3 times" in run.err
    assert (f"Checkpoints leave out {name}" in run.err) == (task == "WarmingUp")
    assert "Checkpoints leave out model.calls" in log_of(run)


def test_running_statistics_are_not_said_to_be_left_out(train):
    said = log_of(train("model=resnet", "model.width=4", "model.stages=1", "trainer.max_steps=1"))
    assert "split" in said and "Checkpoints leave out" not in said


def test_an_exit_of_the_task_in_validation_is_a_failure(train, mine):
    run = train(*mine(task="Exiting"), ok=False)
    assert run.status == 1 and run.err.strip().splitlines()[-1].startswith("data.val: ")
    assert (run.folder / "checkpoints/step_00000004.pt").exists()


def test_an_error_of_the_task_names_the_samples_and_loses_no_step(train, mine, tmp_path):
    data = "data.train._target_=tests.support.collated.Faulty", "+data.train.fault=target", "trainer.shuffle=false"
    settings = mine(*data, "+model.norm=true", "trainer.check=false")
    failed = train(*settings, ok=False)
    last = failed.err.strip().splitlines()[-1]
    assert last.startswith("data.train: ") and f"samples {', '.join(map(str, range(32, 48)))}." in last
    assert (failed.folder / "checkpoints/step_00000002.pt").exists()
    (tmp_path / "mended").touch()
    train(f"resume={failed.folder}")
    assert_same_state(failed.weights, train(*settings).weights, 0)


def test_a_gradient_that_is_not_finite_names_its_own_samples(train, mine):
    run = train(*mine("parallel=single", "trainer.shuffle=false", "+model.fault='nan gradient'"), ok=False)
    run.refused(f"a gradient that was not finite, on samples {', '.join(map(str, range(16)))}.")


def with_new_head():
    model = Net(norm=True).eval()
    model.layers[-1] = nn.Linear(16, 3)
    return model


def test_a_pretrained_model_with_a_new_head_is_trained_in_training_mode(train, mine):
    run = train(*mine("trainer.max_steps=1", f"model._target_={__name__}.with_new_head"))
    assert run.weights["layers.2.num_batches_tracked"] == 1


class Noisy(torch.optim.SGD):
    def step(self, closure=None):
        super().step()
        for weight in self.param_groups[0]["params"]:
            weight.data += torch.randn_like(weight) / 10
        weight.data += torch.distributed.get_rank() * getattr(self, "apart", 0)


class Drifting(Noisy):
    apart = 1


class Centring(Rows):
    @staticmethod
    def collate(samples):
        x, y = default_collate(samples)
        return x - x.mean(0), y


@pytest.mark.parametrize("optimizer", ["Noisy", "Drifting"])
def test_ddp_evaluates_the_model_that_it_saves(train, mine, optimizer):
    couples = [f"data.train._target_={__name__}.Centring"] * (optimizer == "Noisy")
    data = "data.val.count=12", "++data.val.seed=1"
    run = train(*mine(*DDP, "trainer.max_steps=1", *data, *couples, optimizer=optimizer))
    model, val = Net().double(), Rows(12, seed=1)
    model.load_state_dict(run.weights)
    assert run.summary["val_loss"] == pytest.approx(F.cross_entropy(model(val.x.double()), val.y).item(), rel=1e-9)
    assert ("layers.4.bias" in log_of(run)) == (optimizer == "Drifting")
    assert ("The collate function couples samples" in log_of(run)) == bool(couples)


def test_a_trial_winds_counters_back():
    class Counting:
        shared = 0

        def __init__(self):
            self.own = itertools.count(5, 2)

    rollback = Rollback([counting := Counting()])
    for _ in range(2):
        with rollback.trial(0):
            Counting.shared += 1
            assert (next(counting.own), next(counting.own), counting.shared) == (5, 7, 1)
    assert (next(counting.own), Counting.shared) == (5, 0)


class LazySplit:
    def __init__(self):
        self.generator, self.kept = np.random.default_rng(0), None

    def __len__(self):
        return 6

    def __getitem__(self, index):
        if self.kept is None:
            self.kept = self.generator.permutation(12)[:6]
        return int(self.kept[index])


def test_a_split_that_is_drawn_at_the_first_read_is_the_users():
    expected, source = np.random.default_rng(0).permutation(12)[:6].tolist(), Source(LazySplit(), list, torch.float32)
    assert fingerprint.take(source.dataset, False) == fingerprint.take(expected, False)
    with source.trial([0], seed=3):
        assert source.batch(range(6)) == expected
    assert cut(source.divisible(range(6), seed=1), slice(0, 6), 6) == expected


class Cached(Rows):
    def __getitem__(self, index):
        return vars(self).setdefault("cache", {}).setdefault(index, super().__getitem__(index))


def test_a_fingerprint_neither_fills_a_cache_of_augmented_samples_nor_takes_it_for_other_data(train, mine):
    dataset = Cached(4, noise=1)
    assert fingerprint.take(dataset, False)["samples"] == 4 and "cache" not in vars(dataset)
    run = train(*mine(f"data.train._target_={__name__}.Cached", "++data.train.noise=1", "trainer.check=false"))
    assert "has changed" not in train(f"resume={run.folder}").err


def test_a_fingerprint_reads_dataclasses_of_arrays():
    example = dataclasses.make_dataclass("Example", ["x"])
    then, same, other = (fingerprint.take([example(np.full(3, value))], False) for value in (1, 1, 2))
    assert fingerprint.difference(then, other) and not fingerprint.difference(then, same)


def with_count(count, samples):
    x, y = collated.padded(samples)
    return x, y, count(y)


@pytest.mark.parametrize("kind", [int, torch.as_tensor])
def test_a_count_that_is_zero_on_the_first_samples_is_each_shares_own(kind):
    samples = [(torch.ones(2, 4), int(i > 3)) for i in range(6)]
    batch = Source(samples, partial(with_count, lambda y: kind(y.sum())), torch.float32).divisible(range(6), 0)
    assert [cut(batch, rows, 6)[2] for rows in (slice(0, 3), slice(3, 6))] == [0, 2]


def test_a_random_count_is_each_shares_own():
    def masked(samples):
        mask = torch.rand(len(samples), 50) < 0.3
        return mask, int(mask.sum())

    mask, count = cut(Source(range(6), masked, torch.float32).divisible(range(6), 0), slice(0, 2), 6)
    assert count == mask.sum()


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_list_of_numbers_is_cut_with_the_whole_batchs_padding(kind):
    def with_lengths(samples):
        return *collated.padded(samples), kind([len(x) for x, _ in samples]), [224, 224]

    batch = Source(collated.sequences(), with_lengths, torch.float64).divisible(range(6), 0)
    x, _, lengths, setting = cut(batch, slice(1, 3), 6)
    assert torch.equal(x, collated.padded(collated.sequences()[:6])[0][1:3])
    assert (list(lengths), setting) == ([1, 3], [224, 224])
