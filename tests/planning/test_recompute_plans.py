"""Plans with recomputation and with sharded weights, and their lines in `balanced plan`."""

import re
from functools import partial

import pytest
import torch

from balanced import BalancedStep
from balanced.memory.tracker import MemoryTracker
from balanced.planning.profiler import Workload
from balanced.planning.sharded_profiler import ShardedProfiler
from balanced.planning.timeline import Timeline
from balanced.training.tasks import Classification
from tests.support import stacks
from tests.support.planted import job as planted_job
from tests.support.scenarios import assert_same_state
from tests.support.stacks import job

TWO = "parallel.devices=[cpu,cpu]"
slow = partial(pytest.param, marks=pytest.mark.slow)


def within(run, limits_kib):
    assert all(peak <= 2**10 * limit for peak, limit in zip(run.summary["peak_bytes"], limits_kib, strict=True))
    run.predicted_within(0.05)


@pytest.mark.parametrize("strategy", ["balanced", slow("ddp"), slow("fsdp")])
def test_only_the_device_that_cannot_hold_one_row_recomputes(train, strategy):
    settings = job("deep", "trainer.precision=fp64", "trainer.batch_size=4", "optimizer=sgd", sequences=True)
    run = train(*settings, TWO, f"parallel={strategy}", "parallel.memory_limit=[1300KiB,2000KiB]")
    assert (run.summary["recomputing"], run.summary["accumulate"]) == ([0], 2)
    assert "device 0 recomputes the activations of 8 blocks" in (run.folder / "train.log").read_text()
    within(run, [1300, 2000])
    assert_same_state(run.weights, train(*settings, "parallel=single").weights)


def test_recomputation_spares_batchnorm_micro_batches(train):
    rows = "trainer.batch_size=192", "data.train.count=384"
    settings = job("deep", "+model.norm=true", "trainer.precision=fp64", *rows, "optimizer=sgd")
    limited = *settings, TWO, "parallel.memory_limit=[2MiB,8MiB]"
    run = train(*limited)
    assert (run.summary["recomputing"], run.summary["accumulate"]) == ([0], 1)
    within(run, [2048, 8192])
    assert_same_state(run.weights, train(*settings, "parallel=single").weights)
    assert train(*limited, "parallel.recompute=false").summary["accumulate"] > 1


def test_the_step_plans_recomputation_when_its_rows_grow():
    model, limit = stacks.deep(), "700KiB"
    step = BalancedStep(model, Classification(), torch.optim.SGD, ["cpu"] * 2, memory_limit=limit, recompute="auto")
    for tokens in 4, 80:
        step(batch := stacks.Sequences(4, tokens=tokens).tensors)
        stacks.second_passes.clear()
        step(batch)
        assert bool(stacks.second_passes.total()) == (tokens == 80)


@pytest.mark.parametrize(
    ("strategy", "more"),
    [
        slow("balanced", "parallel.recompute=true"),
        ("fsdp", "parallel.recompute=true parallel.split=[12,0] trainer.accumulate=2"),
        slow("fsdp", "parallel.recompute=true trainer.precision=bf16"),
        slow("fsdp", "trainer.precision=bf16"),
        slow("ddp", "parallel.recompute=true trainer.precision=bf16"),
        slow("balanced_gather", "parallel.recompute=true"),
    ],
)
def test_a_transformers_peaks_are_predicted_within_5_percent(train, strategy, more):
    model = "model=transformer", "model.width=32", "model.layers=4", "data=pydoc", "data.context=64"
    settings = TWO, "parallel.memory_limit=1GiB", "trainer.batch_size=12", "trainer.max_steps=2", "trainer.check=false"
    train(*model, *settings, f"parallel={strategy}", *more.split()).predicted_within(0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["model=cnn", "model=mlp model.width=256", "model=resnet model.width=8 model.stages=2"]
)
def test_fsdp_is_predicted_for_the_built_in_models(train, model):
    settings = "parallel.memory_limit=1GiB", "parallel.split=[8,24]", "trainer.batch_size=32", "trainer.max_steps=2"
    train(*model.split(), TWO, "parallel=fsdp", *settings).predicted_within(0.05)


@pytest.mark.parametrize(("strategy", "accumulate"), [("ddp", 1), ("balanced", 2), slow("ddp", 2), slow("single", 2)])
def test_a_tied_weight_that_outweighs_the_activations_is_predicted(train, strategy, accumulate):
    model = "model._target_=tests.training.test_chunked_loss.Words", "+model.classes=50000", "+model.tied=true"
    data = [f"data.{part}._target_={__name__}.few_words" for part in ("train", "val")]
    settings = "parallel.memory_limit=1GiB", "trainer.batch_size=4", "trainer.check=false", "optimizer=sgd"
    devices = "parallel.devices=[cpu]" if strategy == "single" else TWO
    settings += devices, f"parallel={strategy}", f"trainer.accumulate={accumulate}"
    train(*planted_job(*model, *data, *settings)).predicted_within(0.05)


def few_words(**_):
    return torch.utils.data.TensorDataset(*torch.arange(24).view(2, 12, 1))


def test_measuring_fsdp_never_holds_the_model():
    model = stacks.Stack(layers=24, width=64, hidden=128)
    workload = Workload(
        model,
        Classification(),
        torch.optim.AdamW,
        lambda rows: stacks.Sequences(rows, tokens=1).tensors,
        precision="bf16",
    )
    with (tracker := MemoryTracker([torch.device("cpu")])).counting():
        costs = ShardedProfiler(workload, torch.device("cpu"), False, 2, ranks=4).costs()
    whole = sum(weight.nbytes for weight in model.parameters())
    assert tracker.peak[0] < whole / 4 and costs.weights == costs.grads == pytest.approx(whole / 4, rel=0.05)


def test_a_tied_weights_gradients_count_as_summed_in_place():
    def peak(shapes):
        with (timeline := Timeline([torch.device("cpu")] * 2, None, shapes)).counting():
            torch.autograd.grad(weight.square().sum() + weight.exp().sum(), weight)
        return max(sizes[0][0] for (op, _), sizes in timeline.points.items() if op is torch.ops.aten.add.Tensor)

    weight = torch.ones(64, 64, requires_grad=True)
    assert peak(()) - peak([weight.shape]) == weight.nbytes


def test_plan_shows_fsdp_recomputation_and_graphs(cli):
    out = cli("plan", *job("deep", sequences=True), TWO, "parallel.memory_limit=64MiB").out
    largest = {(name, on): int(most) for name, on, most in re.findall(r"^(\w+) +(no|yes) .* (\d+)$", out, re.M)}
    assert all(largest[name, "yes"] > 2 * largest[name, "no"] for name in ("balanced", "ddp", "fsdp"))
    assert re.search(r"^CUDA graphs: yes", out, re.M) and "parallel=auto picks balanced" in out
