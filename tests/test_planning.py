"""Planned runs, `balanced plan`, and recovery from running out of memory."""

import copy
import logging
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from ranks import in_ranks
from scenarios import SCENARIOS, assert_matches, assert_same_state, run
from torch import nn

from balanced import BalancedStep
from balanced.errors import RunError
from balanced.training.tasks import Classification

CPUS = [torch.device("cpu")] * 3
SMALL_TEXT = "data=pydoc data.context=8 model.width=32"
JOBS = [
    "model=cnn",
    "model=mlp",
    f"model=transformer {SMALL_TEXT}",
    f"model=lstm {SMALL_TEXT}",
    "model=resnet model.width=8 model.stages=2",
]


@pytest.mark.parametrize("strategy", ["balanced", "balanced_gather", "ddp"])
@pytest.mark.parametrize("job", JOBS)
def test_predicted_peaks_are_within_5_percent(train, job, strategy):
    settings = (
        "parallel.devices=[cpu,cpu]",
        "parallel.memory_limit=1GiB",
        "parallel.split=[32,64]",
        "trainer.batch_size=96",
    )
    summary = train(*job.split(), f"parallel={strategy}", *settings, "trainer.max_steps=3").summary
    print(
        job,
        strategy,
        [f"{p / m - 1:+.1%}" for p, m in zip(summary["predicted_bytes"], summary["peak_bytes"], strict=True)],
    )
    assert summary["predicted_bytes"] == pytest.approx(summary["peak_bytes"], rel=0.05)


@pytest.mark.parametrize("strategy", ["balanced", "balanced_gather", "ddp"])
def test_unequal_limits_hold_and_the_weights_are_one_devices(train, strategy):
    job = *f"model=transformer {SMALL_TEXT}".split(), "trainer.precision=fp64", "trainer.max_steps=3", "optimizer=sgd"
    planned = train(*job, f"parallel={strategy}", "parallel.gpu0_bsz=auto", "parallel.memory_limit=[16MiB,48MiB,48MiB]")
    summary = planned.summary
    assert all(peak <= limit * 2**20 for peak, limit in zip(summary["peak_bytes"], [16, 48, 48], strict=True)), summary
    assert summary["split"][0] < summary["split"][1]
    assert_same_state(planned.weights, train(*job, "parallel=single").weights)


def test_probing_changes_neither_randomness_nor_order(train):
    job = "model.dropout=0.3", "trainer.max_steps=4", "trainer.batch_size=63", "optimizer=sgd", "trainer.precision=fp64"
    planned = train(*job, "parallel.gpu0_bsz=auto")
    assert planned.summary["split"] == [21, 21, 21]
    assert_same_state(planned.weights, train(*job).weights)


def test_a_fixed_split_puts_the_state_where_there_is_room(train):
    job = "model=mlp", "model.width=256", "model.layers=8", "trainer.max_steps=3"
    uneven = train(*job, "parallel.split=[2,350,350]", "trainer.batch_size=702").summary["peak_bytes"]
    even = train(*job, "parallel.split=[350,350,350]", "trainer.batch_size=1050").summary["peak_bytes"]
    assert max(uneven) < 0.95 * max(even)


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        ("50KiB", ["parallel.memory_limit=50KiB cannot be met", "needs", "50.0 KiB", "of weights"]),
        ("lots", ["parallel.memory_limit='lots'", "300MiB"]),
        ("[1GiB,1GiB]", ["2 limits for 3 devices"]),
        ("900TiB", ["has only"]),
    ],
)
def test_a_limit_that_cannot_be_met_is_refused(train, limit, words):
    refused = train("parallel.gpu0_bsz=auto", f"parallel.memory_limit={limit}", ok=False)
    refused.refused(*words)
    assert refused.summary["steps"] == 0


def test_plan_gives_overrides_that_run_and_leaves_nothing_behind(cli, train, tmp_path):
    job = "model=cnn", "parallel.devices=[cpu,cpu]", "parallel.memory_limit=[700KiB,2MiB]"
    planned = cli("plan", *job)
    assert planned.status == 0 and not list(tmp_path.iterdir())
    assert all(re.search(rf"^{name} ", planned.out, re.M) for name in ("dp", "balanced_gather", "balanced", "ddp"))
    overrides = re.search(r"^  (parallel=balanced .*)", planned.out, re.M)[1].replace("'", "").split()
    peaks = train(*job[:2], *overrides, "trainer.max_steps=3").summary["peak_bytes"]
    assert peaks[0] <= 700 * 2**10 and peaks[1] <= 2 * 2**20


def test_plan_for_eight_gpus_from_one_device(cli):
    def largest(size):
        out = cli("plan", "--gpus", "8", "--memory", size, "parallel.devices=[cpu]").out
        assert "estimate for 8 separate GPUs" in out and "8 x8" in out
        return int(re.search(r"^balanced .* ([\d,]+)$", out, re.M)[1].replace(",", ""))

    assert largest("80MiB") == pytest.approx(2 * largest("40MiB"), rel=0.03)


def test_the_step_plans_again_for_longer_inputs():
    seen = []

    def loss_fn(model, shard):
        seen.append(tuple(shard[0].shape))
        return Classification()(model, shard)

    bare = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 1000)).double()
    sgd = partial(torch.optim.SGD, lr=0.1)
    step = BalancedStep(copy.deepcopy(bare), loss_fn, sgd, CPUS[:2], "auto", memory_limit=["1MiB", "3MiB"])
    for length in 2, 20:
        batch = torch.randint(9, (16, length)), torch.randint(9, (16, length))
        step(batch), seen.clear(), step(batch)
        assert len(seen) == 2 if length == 2 else len(seen) > 2
        for _ in range(2):
            bare.zero_grad()
            nn.functional.cross_entropy(bare(batch[0]).flatten(0, 1), batch[1].flatten()).backward()
            sgd(bare.parameters()).step()
    assert_same_state(step.module.state_dict(), bare.state_dict())


def out_of_memory(*_):
    raise torch.OutOfMemoryError("planted")


def tight(where, rows=2, rank=0, world=None):
    """A task that runs out of memory on more than `rows` rows: after forward, or in the middle of backward."""

    def wrap(task):
        def loss_fn(model, shard):
            short = len(shard[0]) > rows and (world is None or world.rank == rank)
            if short and where == "backward" and torch.is_grad_enabled():
                result = task(lambda x: hooked(model, x), shard)
            else:
                result = task(model, shard)
            return out_of_memory() if short and (where == "forward" or not torch.is_grad_enabled()) else result

        return loss_fn

    def hooked(model, x):
        inner = getattr(model, "module", model)
        first = getattr(inner, "mix", None) or inner.linear
        handle = first.register_forward_hook(lambda _, args, out: out.register_hook(out_of_memory) and None)
        try:
            return model(x)
        finally:
            handle.remove()

    return wrap


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("strategy", ["single", "dp", "balanced_gather", "balanced"])
def test_a_step_is_redone_with_the_same_gradient(strategy, where, caplog):
    with caplog.at_level(logging.WARNING, "balanced"):
        assert_matches(run(strategy, SCENARIOS["uneven"], CPUS, wrap=tight(where, rows=3)), SCENARIOS["uneven"])
    assert [caplog.text.count(f"Out of memory in {phase}") for phase in ("training", "evaluation")] == [1, 1]


NORMED = replace(SCENARIOS["batchnorm, accumulation"], sizes=(12, 12), gpu0_bsz=None)


def test_a_redone_step_counts_once_in_the_buffers():
    assert_matches(run("balanced", replace(NORMED, accumulate=1), CPUS, wrap=tight("backward")), NORMED)


def one_rank_short(devices, world):
    jobs = SCENARIOS["uneven"], replace(NORMED, accumulate=1)
    return [
        [run("ddp", job, devices, world, wrap=tight(where, rank=1, world=world)) for job in jobs]
        for where in ("forward", "backward")
    ]


def regrouped(rows, generator):
    """Each rank keeps its four rows, so a micro-batch has two of each rank's."""
    return [column[[0, 1, 4, 5, 8, 9, 2, 3, 6, 7, 10, 11]] for column in NORMED.batch(rows, generator)]


def test_ddp_recovers_when_only_one_rank_fails():
    for plain, normed in in_ranks(one_rank_short, CPUS)[0]:
        assert_matches(plain, SCENARIOS["uneven"])
        assert_matches(normed, replace(NORMED, batch=regrouped))


def test_without_recovery_or_room_the_run_ends():
    with pytest.raises(torch.OutOfMemoryError, match="planted"):
        run("balanced", SCENARIOS["even"], CPUS, wrap=tight("forward"), recover=False)
    with pytest.raises(RunError, match=r"one sample.*would help"):
        run("balanced", SCENARIOS["even"], CPUS, wrap=tight("forward", rows=0))
