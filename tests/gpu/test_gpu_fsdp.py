"""`fsdp` on ranks that share a GPU: its streams, NCCL, half precision and real lack of memory."""

import math
from functools import partial

import pytest
import torch

from balanced.base_strategy import Setup
from balanced.core.split import Splitter
from balanced.optim.update import Update
from balanced.strategies import BUILDERS
from balanced.training.tasks import Classification
from benchmarks import memory
from tests.support import planted, research
from tests.support.ranks import in_ranks
from tests.support.research import Meddler, assert_same_weights, node, plain_loop
from tests.support.scenarios import assert_same_state
from tests.support.sharded import SHARDED, Wide, assert_all_match, every_scenario

pytestmark = pytest.mark.gpu
FSDP = "parallel=fsdp", "parallel.devices=[0,0]"
MIB = 2**20


@pytest.mark.parametrize("nccl", [False, True])
def test_any_split_and_any_path_is_exact(nccl):
    names = ["blocks, idle rank", "skipped blocks", "out of memory"] if nccl else list(SHARDED)
    recomputed = ["batchnorm in blocks"]
    assert_all_match(in_ranks(partial(every_scenario, names, recomputed), ["cuda:0"] * 3, nccl)[0])


def test_edits_the_average_and_a_resume(train):
    run = train(*research.job(node("callbacks.meddler", "Meddler"), *FSDP, "trainer.ema=0.7", "trainer.max_steps=8"))
    run = train(f"resume={run.folder}", "trainer.max_steps=16", folder=run.folder)
    assert_same_weights(run.weights, plain_loop(Meddler(), ema=0.7)[1][16].weights)


def test_no_rank_holds_the_whole_model_at_the_start_or_when_saving(train):
    """Plain SGD on four ranks: the weights' and gradients' shards together are half of the weights."""
    model = "model._target_=tests.support.sharded.Wide", "+model.width=2048", "+model.blocks=32"
    settings = "optimizer=sgd", "optimizer.momentum=0", "trainer.max_steps=1", "data.val.count=4"
    run = train(*planted.job("parallel=fsdp", "parallel.devices=[0,0,0,0]", *model, *settings))
    whole = sum(weight.nbytes for weight in run.weights.values())
    assert whole > 512 * MIB and max(run.summary["peak_bytes"]) < 0.9 * whole


def trained(precision, rows, capped, devices, world):
    torch.manual_seed(0)
    model, data = Wide(256, 4).to(torch.float64 if precision == "fp64" else torch.float32), planted.Rows(rows)
    start = {key: value.clone() for key, value in model.state_dict().items()}
    sgd, splitter = partial(torch.optim.SGD, lr=0.05), Splitter(world.size)
    setup = Setup(model, Classification(), sgd, devices, splitter, Update(precision, 1.0), world)
    strategy = BUILDERS["fsdp" if world.size > 1 else "single"](setup)
    if capped and world.rank == 1:
        torch.cuda.set_per_process_memory_fraction(200 * MIB / torch.cuda.mem_get_info()[1])
    for _ in range(3):
        strategy.train([c.chunk(world.size)[world.rank] for c in (data.x.to(model.last.weight.dtype), data.y)], rows)
    torch.cuda.set_per_process_memory_fraction(1.0)
    with strategy.weights.collected():
        moved = {k: v.cpu() - start[k] for k, v in model.state_dict().items() if world.rank == 0}
    return moved, strategy.recovery.training.accumulate


CASES = {"bf16": (64, False, 5e-2), "fp16": (64, False, 1e-2), "fp64": (2**15, True, 1e-9)}


def every_precision(devices, world):
    return {precision: trained(precision, *case[:2], devices, world) for precision, case in CASES.items()}


def test_half_precision_and_a_rank_that_runs_out_of_memory():
    got, alone = (in_ranks(every_precision, ["cuda:0"] * ranks)[0] for ranks in (2, 1))
    for precision, (_, capped, tolerance) in CASES.items():
        assert_same_state(got[precision][0], alone[precision][0], tolerance)
        assert (got[precision][1] > 1) == capped


def capped_llama(name, cap):
    """A Llama in a process whose allocator is held to `cap` bytes. Its matrices repeat one row of noise, for speed."""
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    model, noise = memory.blank_model(name), 0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
    for weight in model.parameters():
        for part in weight.data.view(-1).split(len(noise)):
            part.copy_(noise[: len(part)] + (weight.dim() == 1))
    return model


@pytest.mark.slow
def test_four_ranks_of_8_gib_train_a_llama_whose_weights_and_gradients_pass_that(train):
    """It needs 40 GiB of the GPU and of the host, and 20 GiB of disk."""
    texts = "{_target_:benchmarks.foreign.Tokens,tokens:1024,count:%d}"
    run = train(
        *("~model", f"+model={{_target_:{__name__}.capped_llama,name:llama_1b,cap:{8192 * MIB}}}"),
        *("~task", "+task={_target_:benchmarks.foreign.task,_partial_:true}"),
        *("~data", f"+data={{train:{texts % 12},val:{texts % 4}}}"),
        *("parallel=auto", "parallel.devices=[0,0,0,0]", "parallel.memory_limit=8GiB", "trainer.precision=bf16"),
        *("trainer.batch_size=4", "trainer.epochs=1", "trainer.log_every=1", "scheduler=none", "optimizer.lr=1e-4"),
    )
    print(run.summary["picked"], run.summary["peak_bytes"], run.summary["predicted_bytes"], run.summary["val_loss"])
    assert run.summary["strategy"] == "fsdp" and max(run.summary["peak_bytes"]) < 8192 * MIB
    assert run.summary["val_loss"] < math.log(128256) - 1  # chance
    run.predicted_within(0.05)
