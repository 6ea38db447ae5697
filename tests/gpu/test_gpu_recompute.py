"""Recomputation with CUDA's generators, graphs and allocator."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn

from balanced import BalancedStep
from balanced.training.tasks import Classification
from balanced.utils import torch_internals
from tests.gpu.test_gpu_memory import MIB, cap, empty_gpu  # noqa: F401
from tests.memory.test_recompute import batches, own_loss, seeded, tiny_transformer
from tests.support import stacks
from tests.support.scenarios import assert_same_state

pytestmark = pytest.mark.gpu


def trained(model, loss_fn, data, **options):
    seeded()
    step = BalancedStep(copy.deepcopy(model), loss_fn, partial(torch.optim.SGD, lr=0.05), [0, 0], **options)
    for batch in data:
        step(batch)
    return {key: value.cpu() for key, value in step.module.state_dict().items()}


class Dropout(stacks.Block):
    def middle(self, h):
        return nn.functional.dropout(h.tanh(), 0.3, self.training)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("block", [Dropout, stacks.Dropping, stacks.Normed])
def test_dropout_and_batchnorm_are_as_without_it(block, graphs):
    run = partial(trained, stacks.Stack(block).double(), Classification(), batches(6), gpu0_bsz=3, graphs=graphs)
    assert_same_state(run(recompute=True), run())


@pytest.mark.parametrize("graphs", [False, True])
def test_attention_draws_the_same_in_bf16(graphs):
    model, data = tiny_transformer("Llama", hidden_size=64).float(), list(torch.randint(20, (6, 4, 32)))
    run = partial(trained, model, own_loss, data, precision="bf16", graphs=graphs)
    moved = [{k: v - model.state_dict()[k] for k, v in run(recompute=on).items()} for on in (True, False)]
    assert_same_state(*moved, tolerance=0.02)


def test_a_row_that_is_too_large_is_recomputed(caplog):
    model = stacks.Stack(layers=24, hidden=4096).double()
    data = [(torch.randn(2, 1024, 6).double(), torch.zeros(2, 1024).long())] * 2  # 32 MiB for each block and row
    expected = trained(model, Classification(), data)
    gc.collect()
    torch_internals.clear_blas_workspaces()
    cap(600 * MIB)
    assert_same_state(trained(model, Classification(), data, recompute="auto"), expected)
    assert "from now on, every device recomputes" in caplog.text


@pytest.mark.parametrize("strategy", ["balanced", "fsdp"])
def test_peaks_are_predicted_with_recomputation_and_a_tied_weight(train, strategy):
    settings = "parallel.devices=[0,0]", "parallel.memory_limit=2GiB", "parallel.recompute=true", "trainer.max_steps=4"
    run = train("experiment=memory", "model.tied=true", "trainer.precision=bf16", f"parallel={strategy}", *settings)
    run.predicted_within(0.05)


@pytest.mark.filterwarnings("ignore:TensorFloat32", "ignore:The .grad attribute")
def test_compiled_blocks_are_replayed(train):
    job = "data=pydoc", "model=transformer", "parallel.devices=[0,0]", "trainer.max_steps=8", "optimizer=sgd"
    run = train(*job, "trainer.compile=true", "parallel.recompute=true")
    assert run.summary["graphs"]
    assert_same_state(run.weights, train(*job).weights, tolerance=1e-3)
