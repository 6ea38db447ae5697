"""Planned runs, `balanced plan`, and recovery from running out of memory."""

import copy
import gc
import itertools
import logging
import random
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from balanced import BalancedStep
from balanced.core.split import Splitter
from balanced.memory.meters import make_meter
from balanced.memory.optimizer_cost import StateCost, measure_state
from balanced.memory.solver import Curve
from balanced.memory.tracker import MemoryTracker
from balanced.planning.cost_model import CostModel
from balanced.planning.profiler import Costs, MemoryProfiler, Workload
from balanced.training.loading.source import Source
from balanced.training.planning import longest
from balanced.training.tasks import Classification
from balanced.utils import pytree
from balanced.utils.errors import RunError, SettingError
from tests.support import spies
from tests.support.planted import job as planted_job
from tests.support.planted import out_of_memory
from tests.support.ranks import in_ranks
from tests.support.scenarios import SCENARIOS, assert_matches, assert_same_state, run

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
    train(*job.split(), f"parallel={strategy}", *settings, "trainer.max_steps=3").predicted_within(0.05)


@pytest.mark.parametrize("strategy", ["single", "balanced", "balanced_gather", "ddp", "fsdp"])
def test_the_weight_average_is_planned_for(train, strategy):
    """The model has many blocks, as a CPU rank's peak varies from run to run by a buffer of one block's collectives."""
    devices = "[cpu]" if strategy == "single" else "[cpu,cpu]"
    model = "model._target_=tests.support.sharded.Wide", "data.val.count=4"
    settings = f"parallel.devices={devices}", "parallel.memory_limit=1GiB", "trainer.max_steps=3", "trainer.ema=0.9"
    train(*planted_job(f"parallel={strategy}", *model, *settings)).predicted_within(0.05)


@pytest.mark.parametrize("strategy", ["dp", "balanced_gather"])
def test_a_gathered_flow_on_one_device_is_predicted_too(train, strategy):
    settings = "parallel.devices=[cpu]", "parallel.memory_limit=1GiB", "trainer.batch_size=32", "trainer.max_steps=2"
    train("experiment=memory", f"parallel={strategy}", *settings).predicted_within(0.05)


@pytest.mark.parametrize("strategy", ["balanced", "balanced_gather", "ddp"])
def test_unequal_limits_hold_and_the_weights_are_one_devices(train, strategy):
    job = *f"model=transformer {SMALL_TEXT}".split(), "trainer.precision=fp64", "trainer.max_steps=3", "optimizer=sgd"
    planned = train(*job, f"parallel={strategy}", "parallel.gpu0_bsz=auto", "parallel.memory_limit=[16MiB,48MiB,48MiB]")
    summary = planned.summary
    assert all(peak <= limit * 2**20 for peak, limit in zip(summary["peak_bytes"], [16, 48, 48], strict=True)), summary
    assert summary["split"][0] < summary["split"][1]
    assert_same_state(planned.weights, train(*job, "parallel=single").weights)


def test_profiling_changes_neither_randomness_nor_order(train):
    job = "model.dropout=0.3", "trainer.max_steps=4", "trainer.batch_size=63", "optimizer=sgd", "trainer.precision=fp64"
    planned = train(*job, "parallel.gpu0_bsz=auto")
    assert planned.summary["split"] == [21, 21, 21]
    assert_same_state(planned.weights, train(*job).weights)


def test_a_fixed_split_puts_the_state_where_memory_is_free(train):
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
        return Classification(sliced=False)(model, shard)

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


def test_without_recovery_or_memory_the_run_ends():
    with pytest.raises(torch.OutOfMemoryError, match="planted"):
        run("balanced", SCENARIOS["even"], CPUS, wrap=tight("forward"), recover=False)
    with pytest.raises(RunError, match=r"one sample.*would help"):
        run("balanced", SCENARIOS["even"], CPUS, wrap=tight("forward", rows=0))


def test_a_limit_too_small_for_any_state_is_met_without_it(train):
    job = "parallel.gpu0_bsz=auto", "parallel.memory_limit=[300KiB,1MiB,1MiB]", "trainer.max_steps=2"
    assert train("model=cnn", *job).summary["peak_bytes"][0] <= 300 * 2**10


@pytest.mark.parametrize("split", ["[45,45,45,45]", "[0,90,90]"])
def test_summing_the_gradients_of_many_replicas_is_predicted(train, split):
    devices = ",".join(["cpu"] * len(split.split(",")))
    job = "model=mlp", "model.width=512", "parallel=balanced_gather", "parallel.memory_limit=1GiB"
    job += f"parallel.devices=[{devices}]", f"parallel.split={split}", "trainer.max_steps=2", "trainer.batch_size=180"
    summary = train(*job, "optimizer=sgd").summary
    assert summary["predicted_bytes"] == pytest.approx(summary["peak_bytes"], rel=0.05)


def test_ddp_shards_whole_tensors():
    nothing, state = Curve(((0, 0),)), StateCost(2 * 90, 0, sizes=(10, 50, 20, 10))
    costs = Costs(0, 0, 0, state, nothing, nothing, nothing, (), 0)
    cost_model = CostModel("ddp", [costs] * 3, [1000] * 3, shard_optimizer=True)
    assert cost_model.assess(Splitter(3), 3).peaks == (100, 40, 40)


def test_plans_overrides_can_be_added_to_its_own(cli, train):
    job = "model=mlp", "parallel.gpu0_bsz=2", "parallel.devices=[cpu]"
    out = cli("plan", "--gpus", "3", "--memory", "1GiB", *job).out
    overrides = re.search(r"^  (parallel=balanced .*)", out, re.M)[1].replace("'", "").split()
    overrides = [word.replace("devices=3", "devices=[cpu,cpu,cpu]") for word in overrides]  # whatever GPUs are here
    assert train(*job, *overrides, "trainer.max_steps=1").summary["split"] == [2, 31, 31]
    refused = cli("plan", "--gpus", "2", "--memory", "9KiB", *job, "parallel.gpu0_bsz=null", "parallel.split=[4,60]")
    refused.refused("--memory=9.00 KiB cannot be met")


def test_counting_does_not_see_a_copy_that_only_counting_causes():
    layer, rows, count = nn.Linear(2, 1000), torch.ones(8, 4, 2).transpose(0, 1), MemoryTracker(CPUS)
    with count.counting():
        outputs = layer(rows)
    assert count.peak[0] == pytest.approx(outputs.nbytes, rel=0.01)


def test_the_longest_batch_has_each_fields_longest():
    pairs = [(torch.ones(a), torch.ones(b)) for a, b in [(2, 2), (9, 1), (5, 4), (1, 7), (3, 3), (2, 2)]]
    assert longest(Source(pairs, None, torch.float32)) == [1, 3]


def token_step(limit, seen):
    def loss_fn(model, shard):
        seen.append(len(shard[0]))
        return Classification(sliced=False)(model, shard)

    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 1000))
    return BalancedStep(model, loss_fn, partial(torch.optim.SGD, lr=0.1), CPUS[:2], "auto", memory_limit=limit)


@pytest.mark.parametrize("earlier", [[(4, 20), (16, 2)], [(16, 2), (1, 20)]])
def test_the_step_keeps_its_limit_in_any_order_of_shapes(earlier):
    step = token_step("1MiB", seen := [])
    for shape in *earlier, (16, 20), (16, 20):
        seen.clear()
        step((torch.zeros(shape).long(), torch.zeros(shape).long()))
    assert max(seen) * 3 * 20 * 1000 * 4 <= 2**20  # cross-entropy holds the logits three times


def test_the_step_is_planned_from_two_rows_without_touching_weights_or_evaluating():
    def loss_fn(model, x):
        assert model.training
        if len(x) > 2:
            out_of_memory()
        model.bias.data += 1
        return model(x).sum(), len(x)

    model = nn.Linear(2, 2)
    expected = model.bias.detach() + 1
    BalancedStep(model, loss_fn, partial(torch.optim.SGD, lr=0), CPUS[:2], "auto")(torch.ones(4, 2))
    assert torch.equal(model.bias, expected)


class OwnAdam(torch.optim.AdamW):
    """Its tensors stay whole, as nothing is known of a subclass."""


def perceptron(*widths):
    return nn.Sequential(*(nn.Linear(a, b) for a, b in itertools.pairwise((64, *widths, 10))))


def points(rows):
    return torch.randn(rows, 64), torch.randint(10, (rows,))


def metered(model, optimizer, gpu0_bsz, limits):
    resident, made = list(model.parameters()), []
    meter = make_meter(CPUS, lambda: spies.streams_of(made[0]), resident, allocator=False)
    with meter.watch():
        made.append(BalancedStep(model, Classification(), optimizer, CPUS, gpu0_bsz, memory_limit=limits))
    return made[0], meter


def assert_within(limits, step, meter, batch):
    step(batch)  # profiling is not held to a limit
    with meter.watch():
        step(batch)
        step(batch)
    assert all(peak <= 1.01 * limit for peak, limit in zip(meter.peaks(), limits, strict=True)), meter.peaks()


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, OwnAdam])
def test_a_limit_is_kept_or_refused(optimizer):
    draw, kept = random.Random(0), 0
    for _ in range(12):
        model = perceptron(*(draw.choice([32, 128, 512]) for _ in range(draw.randint(1, 3))))
        weights = sum(weight.nbytes for weight in model.parameters())
        limits = [int(weights * draw.uniform(1.1, 7)) for _ in CPUS]
        with suppress(SettingError):
            assert_within(limits, *metered(model, optimizer, draw.choice([0, 4, "auto"]), limits), points(48))
            kept += 1
    assert 4 <= kept < 12


def test_a_tensor_that_stays_whole_goes_to_the_device_that_can_hold_it():
    model = perceptron(512, 512)
    limits = [int(size * 2**20) for size in (3, 3, 8)]
    assert_within(limits, *metered(model, OwnAdam, "auto", limits), points(48))


def test_a_device_whose_memory_is_too_small_for_a_whole_tensor_gets_no_state():
    limits, model = [1095130, 2419134], perceptron(256, 256, 128)
    step = BalancedStep(model, Classification(), OwnAdam, CPUS[:2], "auto", memory_limit=limits)
    step(points(256))
    assert spies.state_split_of(step)[0] == 0


def test_planning_does_not_step_an_optimizer_inside_another():
    class Outer(torch.optim.SGD):
        def __init__(self, weights):
            self.inner = torch.optim.SGD(weights, lr=0.1)
            super().__init__(self.inner.param_groups)

        def step(self):
            self.inner.steps = getattr(self.inner, "steps", 0) + 1
            self.inner.step()

    step = BalancedStep(perceptron(8), Classification(), Outer, CPUS, "auto")
    step(points(12))
    assert step.optimizer.template.inner.steps == 1


def test_a_short_batch_that_is_redone_is_reported_once(caplog):
    def loss_fn(model, shard):
        return out_of_memory() if len(shard[0]) not in (1, 2, 4) else Classification()(model, shard)

    step = BalancedStep(perceptron(8), loss_fn, OwnAdam, CPUS[:1])
    for rows in 16, 3, 3:
        step(points(rows))
    assert caplog.text.count("Out of memory") == 2 and "short batch in 2" in caplog.text


def test_the_scratch_of_two_tensors_in_a_row_is_planned_for():
    optimizer = OwnAdam(weights := [nn.Parameter(torch.ones(64, 64)) for _ in range(2)], foreach=False)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    count = MemoryTracker(CPUS[:1])
    for tensor in [*weights, *(w.grad for w in weights), *pytree.tensors(list(optimizer.state.values()))]:
        count.adopt(tensor, 0)
    with count.counting():
        optimizer.step()
    assert measure_state(optimizer).spike == pytest.approx(count.peak[0] - count.live[0], rel=0.02)


WEIGHTS_ONLY = [int(size * 2**20) for size in (1.25, 7, 7)]  # of perceptron(512, 512), on device 0


@pytest.mark.parametrize("gpu0_bsz", [0, "auto"])
def test_an_idle_device_needs_memory_for_the_weights_alone(gpu0_bsz):
    assert_within(WEIGHTS_ONLY, *metered(perceptron(512, 512), OwnAdam, gpu0_bsz, WEIGHTS_ONLY), points(48))


def test_the_step_is_planned_with_the_users_own_groups():
    model = perceptron(512, 512)
    rates = {weight: 1e-3 / weight.dim() for weight in model.parameters()}

    def optimizer(weights):
        return torch.optim.AdamW([{"params": [weight], "lr": rates[weight]} for weight in weights])

    assert_within(WEIGHTS_ONLY, *metered(model, optimizer, "auto", WEIGHTS_ONLY), points(48))


@pytest.mark.parametrize("change", ["thaw", "add"])
def test_the_step_plans_again_for_more_trained_weights(change):
    model, limits = perceptron(512, 512).requires_grad_(False), [int(size * 2**20) for size in (2.6, 7, 7)]
    model[-1].requires_grad_(True)
    step, meter = metered(model, torch.optim.AdamW, "auto", limits)
    step(points(4096))
    if change == "add":
        step.optimizer.add_param_group({"params": model.append(nn.Linear(10, 10))[-1].parameters()})
    model.requires_grad_(True)
    assert_within(limits, step, meter, points(4096 + (change == "add")))


def test_loaded_state_waits_on_the_host_for_the_plan():
    batch, first = points(48), BalancedStep(perceptron(512, 512).double(), Classification(), torch.optim.AdamW, CPUS)
    batch = batch[0].double(), batch[1]
    first(batch)
    step, _ = metered(perceptron(512, 512).double(), torch.optim.AdamW, "auto", None)
    step.load_state_dict(first.state_dict())
    assert not step.optimizer.has_state()
    step.optimizer.state_dict()["state"].clear()
    torch.testing.assert_close(step.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])
    first(batch), step(batch)
    assert_same_state(step.module.state_dict(), first.module.state_dict())


def test_a_new_plan_keeps_evaluations_micro_batches(caplog):
    def loss_fn(model, shard):
        return Classification()(model, shard) if model.training or len(shard[0]) <= 4 else out_of_memory()

    step = BalancedStep(perceptron(8), loss_fn, OwnAdam, CPUS, "auto")
    for rows in 24, 27:
        step(points(rows))
        step.evaluate([points(24)])
    assert caplog.text.count("Out of memory in evaluation") == 1


SHORT_OF_MEMORY = (
    "model._target_=tests.support.planted.ShortOfMemory",
    "+model.norm=true",
    "trainer.precision=fp64",
    "parallel.devices=[cpu,cpu]",
)


@pytest.mark.parametrize("strategy", ["balanced", "balanced_gather", "ddp"])
def test_added_micro_batches_leave_batchnorm_no_single_row(train, strategy):
    """The epoch's last batch has two rows."""
    summary = train(*planted_job(*SHORT_OF_MEMORY, f"parallel={strategy}", most=[4, 99])).summary
    assert (summary["status"], summary["accumulate"]) == ("finished", 2)


def test_micro_batches_that_were_asked_for_are_kept_and_the_single_row_is_explained(train):
    train(*planted_job(*SHORT_OF_MEMORY, "trainer.accumulate=2"), ok=False).refused(
        "micro-batch of one row", "batch size"
    )


def test_ddp_resumes_exactly_after_a_recovery(train):
    settings = planted_job(*SHORT_OF_MEMORY, "parallel=ddp", most=[4, 99])
    stopped = train(*settings, "+model.fault=term", "+model.at=5", ok=False)
    assert 1 < stopped.summary["steps"] < 8
    resumed = train(f"resume={stopped.folder}", "+model.fault=null", folder=stopped.folder)
    torch.testing.assert_close(resumed.weights, train(*settings).weights, rtol=0, atol=0)
    assert (stopped.folder / "train.log").read_text().count("Out of memory") == 1


def test_a_resume_is_exact_after_a_short_batch_ran_out_of_memory(train, tmp_path):
    def settings(marker):
        fault = {"fault": "out of memory", "rows": 2, "once": str(tmp_path / marker)}
        unchecked = "trainer.check=false"  # its pass of two rows would use the fault up
        return planted_job(
            "parallel=single", "parallel.devices=[cpu]", "scheduler=none", unchecked, dropout=0.5, **fault
        )

    first = train(*settings("stopped"), "trainer.epochs=1")
    assert first.summary["accumulate"] == 2
    resumed = train(f"resume={first.folder}", "trainer.epochs=3", folder=first.folder)
    torch.testing.assert_close(resumed.weights, train(*settings("straight")).weights, rtol=0, atol=0)


def test_ddp_shows_that_a_later_rank_recovered_in_evaluation(train):
    folder = train(*planted_job(*SHORT_OF_MEMORY, "parallel=ddp", most=[99, 4])).folder
    assert (folder / "train.log").read_text().count("Out of memory in evaluation") == 1


def test_the_garbage_collector_does_not_change_a_memory_profile():
    def littering(model, x):
        cycle = [torch.empty(len(x), 2**14)]
        cycle.append(cycle)
        del cycle
        return model(x).square().sum(), len(x)

    def peak(threshold):
        gc.set_threshold(threshold, 10**6, 10**6)
        return MemoryProfiler(workload, torch.device("cpu"), allocator=False).costs().once(64)

    workload = Workload(nn.Linear(8, 2**10), littering, torch.optim.SGD, lambda rows: torch.randn(rows, 8))
    usual = gc.get_threshold()
    try:
        assert peak(10) == peak(10**6)
    finally:
        gc.set_threshold(*usual)
