"""Plans against the real allocator, and recovery under a real cap."""

import copy
import gc
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

from balanced import BalancedStep
from balanced.base_strategy import Setup
from balanced.core.split import Splitter
from balanced.strategies import BUILDERS
from balanced.training.tasks import Classification
from balanced.utils import torch_internals
from balanced.utils.errors import RunError
from tests.memory.test_after_out_of_memory import activations_in_the_retry
from tests.support import planted
from tests.support.ranks import in_ranks
from tests.support.scenarios import assert_same_state

pytestmark = pytest.mark.gpu
MIB = 2**20
WHOLE_LOGITS = Classification(sliced=False)  # they are what runs out of memory


@pytest.fixture(autouse=True)
def empty_gpu():
    gc.collect()
    torch_internals.clear_blas_workspaces()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def cap(size):
    """Allow `size` beyond what earlier tests left reserved."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])


@pytest.mark.parametrize("strategy", ["balanced", "balanced_gather", "ddp"])
@pytest.mark.parametrize(
    "job", ["model=cnn", "model=mlp", "model=resnet", "experiment=memory", "data=pydoc model=lstm"]
)
def test_predicted_peaks_are_within_5_percent(train, job, strategy):
    settings = "parallel.devices=[0,0]", "parallel.memory_limit=4GiB", "parallel.split=[32,64]", "trainer.batch_size=96"
    train(*job.split(), f"parallel={strategy}", *settings, "trainer.max_steps=5").predicted_within(0.05)


def test_each_virtual_device_is_charged_its_part_of_the_weight_average(train):
    model = "model._target_=tests.support.sharded.Wide", "+model.width=2048", "+model.blocks=8"
    settings = "parallel.devices=[0,0]", "parallel.memory_limit=2GiB", "trainer.max_steps=4", "trainer.ema=0.9"
    train(*planted.job(*model, *settings)).predicted_within(0.05)


@pytest.mark.filterwarnings("ignore:TensorFloat32")
def test_the_plan_holds_for_compiled_code(train):
    """But for the device on which the compiler times its kernels. `pytest -rP` shows both."""
    settings = "parallel.devices=[0,0]", "parallel.memory_limit=4GiB", "trainer.compile=true", "trainer.max_steps=5"
    summary = train("experiment=memory", *settings).summary
    print(predicted := summary["predicted_bytes"], measured := summary["peak_bytes"])
    assert predicted[1] == pytest.approx(measured[1], rel=0.05)


def test_a_slow_cpu_beside_a_gpu_gets_little(train):
    split = train(
        "experiment=memory", "parallel.devices=[cuda:0,cpu]", "parallel.gpu0_bsz=auto", "trainer.max_steps=2"
    ).summary["split"]
    assert split[0] > 10 * split[1]


def test_the_run_says_when_one_device_would_be_faster(train):
    run = train("experiment=memory", "parallel.devices=[cuda:0,cpu]", "trainer.batch_size=16", "trainer.max_steps=12")
    assert run.err.count("One device would probably be faster") == 1


def wide_job(width=16):
    """A row takes about 6 MiB in fp64."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, width), nn.Linear(width, 4096)).double()
    return model, [(torch.randint(50, (256, 64)), torch.randint(4096, (256, 64))) for _ in range(5)]


def plain_weights(width=16):
    model, data = wide_job(width)
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for x, y in data:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.cuda()).flatten(0, 1), y.cuda().flatten()).backward()
        optimizer.step()
    return {key: value.cpu() for key, value in model.state_dict().items()}


@pytest.mark.parametrize("graphs", [False, True])
def test_balanced_survives_a_cap_that_ends_it_without_recovery(graphs, caplog):
    expected = plain_weights()
    cap(500 * MIB)
    model, data = wide_job()
    with pytest.raises(torch.OutOfMemoryError):
        BalancedStep(model, WHOLE_LOGITS, torch.optim.AdamW, [0, 0], recover=False)(data[0])
    step = BalancedStep(wide_job()[0], WHOLE_LOGITS, torch.optim.AdamW, [0, 0], graphs=graphs)
    for batch in data:
        step(batch)
    assert_same_state(step.module.state_dict(), expected)
    assert step.evaluate([[torch.cat(column) for column in zip(*data, strict=True)]])["loss"] > 0
    assert "Out of memory in training" in caplog.text and "Out of memory in evaluation" in caplog.text


def test_under_any_cap_graphs_leave_memory_for_the_optimizer():
    """Its state takes 64 MiB, so one of these caps lets the passes fit with less than that to spare."""
    expected, (model, data) = plain_weights(1024), wide_job(1024)
    for size in range(600, 1000, 50):
        cap(size * MIB)
        step = BalancedStep(copy.deepcopy(model), WHOLE_LOGITS, torch.optim.AdamW, [0, 0], graphs=True)
        for batch in data:
            step(batch)
        assert_same_state(step.module.state_dict(), expected)
        del step
        gc.collect()
        torch_internals.clear_blas_workspaces()


def one_rank_capped(recover, devices, world):
    model, data = wide_job()
    if world.rank == 1:
        cap(300 * MIB)
    setup = Setup(model, WHOLE_LOGITS, torch.optim.AdamW, devices, Splitter(2), world=world, recover=recover)
    strategy = BUILDERS["ddp"](setup)
    for batch in data:
        strategy.train([column.chunk(2)[world.rank] for column in batch], 256)
    return {key: value.cpu() for key, value in model.state_dict().items()}, strategy.recovery.training.accumulate


@pytest.mark.parametrize("nccl", [False, True])
def test_ddp_survives_one_capped_rank(nccl):
    for state, accumulate in in_ranks(partial(one_rank_capped, True), ["cuda:0"] * 2, nccl):
        assert accumulate > 1
        assert_same_state(state, plain_weights())


def test_ddp_ends_without_recovery():
    with pytest.raises(RunError, match=r"(?s)Rank 1 failed.*out of memory"):
        in_ranks(partial(one_rank_capped, False), ["cuda:0"] * 2)


def test_when_one_sample_cannot_fit_the_error_has_the_figures():
    step = BalancedStep(wide_job()[0], WHOLE_LOGITS, torch.optim.AdamW, [0, 0])
    cap(300 * MIB)
    with pytest.raises(RunError, match=r"one sample.*fixed cost is .*iB and the budget is .*iB.*would help"):
        step((torch.zeros(4, 20000).long(), torch.zeros(4, 20000).long()))


def test_saving_does_not_raise_the_peak():
    step = BalancedStep(wide_job()[0], WHOLE_LOGITS, torch.optim.AdamW, [0, 0])
    step(wide_job()[1][0])
    torch.cuda.reset_peak_memory_stats()
    step.state_dict()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.parametrize("graphs", [False, True])
def test_gpu_memory_is_flat_over_5000_steps(graphs):
    step = BalancedStep(nn.Linear(8, 3), WHOLE_LOGITS, torch.optim.AdamW, [0, 0], 2, graphs=graphs)
    batch, held = (torch.randn(8, 8), torch.zeros(8).long()), []
    for i in range(5000):
        step(batch)
        if i in (99, 4999):
            gc.collect()
            held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[1][0] <= held[0][0] and held[1][1] <= held[0][1]


def test_a_sweep_leaves_nothing_on_the_gpu(tmp_path):
    """Each job's process ends with the job, so only the sweep's own could keep anything."""
    sweep = ["train", "-m", "seed=0,1", "model=mlp", "parallel.devices=[0,0]", "trainer.max_steps=2"]
    script = f"import torch; from balanced.cli import main; print(main({sweep}), torch.cuda.is_initialized())"
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith("0 False\n"), done.stderr


@pytest.mark.parametrize("strategy", ["single", "balanced"])
def test_a_retry_starts_without_the_failed_pass_s_activations(strategy):
    failed, seen = activations_in_the_retry(strategy, [torch.device("cuda:0")] * 2)
    assert failed and seen and not any(seen)
