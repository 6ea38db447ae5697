"""`graphs="auto"` with real CUDA graphs: dropout, captures that fail, and transformers' attention kernels."""

import logging
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from balanced import BalancedStep
from tests.support import spies
from tests.support.auto_graphs import AutoGraphs, Declared, declared_squares
from tests.support.habits import Net, trained, verdicts
from tests.support.ranks import in_ranks
from tests.support.scenarios import assert_same_state

pytestmark = pytest.mark.gpu
GPUS = [torch.device("cuda", 0)] * 2


class TestOnAGpu(AutoGraphs):
    @pytest.fixture
    def devices(self):
        return GPUS

    @pytest.mark.parametrize("norm", [False, True])
    def test_replays_draw_the_dropout_masks_of_eager_passes(self, devices, norm):
        assert spies.graph_count(self.as_without_graphs(partial(Net, None, norm, 0.5), devices))

    def test_a_tensor_on_the_gpu_may_change_at_every_step(self, devices):
        weight = torch.ones((), device=devices[0])
        make = partial(Net, lambda model, x: x * weight)
        assert spies.graph_count(self.as_without_graphs(make, devices, between=lambda _, n: weight.fill_(1 + n)))

    def test_a_copy_from_the_host_ends_in_eager_passes(self, devices, caplog):
        self.as_without_graphs(partial(Net, lambda model, x: x * torch.tensor([2.0], device=x.device)), devices)
        assert "CUDA graphs: no" in verdicts(caplog)[-1] and "test_gpu_auto_graphs.py:" in verdicts(caplog)[-1]


def train_after_many_pools(devices, world):
    for _ in range(300):
        torch.cuda.MemPool()
    kept = {}

    def caching(model, x):  # the second shape leaves a tensor in the graphs' pool
        if (key := (id(model), len(x))) not in kept:
            kept[key] = x.new_full([len(x), 1], 2)
        return x * kept[key]

    make, states = partial(Net, caching), []
    for graphs in False, True:
        kept.clear()
        step, state = trained(make, GPUS, graphs, sizes=(8, 8, 8, 8, 6), steps=24)
        states.append(state)
    assert_same_state(*states)
    return spies.graph_count(step)


def test_pools_with_large_ids_are_inspected_safely():
    assert in_ranks(train_after_many_pools, ["cuda:0"])[0]


def waits(model, x):
    torch.cuda.synchronize()  # torch does not refuse this one in advance, so CUDA gives up the capture
    return x


def spoil_captures(devices, world):
    for norm in False, True:
        make = partial(Declared, waits, norm, 0.5)
        assert_same_state(*(trained(make, GPUS, graphs, declared_squares)[1] for graphs in ("auto", False)))
    step, state = trained(partial(Net, None, True, 0.5), GPUS, "auto")
    assert_same_state(state, trained(partial(Net, None, True, 0.5), GPUS, False)[1])
    torch.cuda.empty_cache()
    return spies.graph_count(step), torch.rand(2, device="cuda").numel()


def test_a_capture_that_cuda_gives_up_leaves_the_process_usable():
    assert in_ranks(spoil_captures, ["cuda:0"])[0] == (2, 2)


@pytest.mark.parametrize("graphs", ["auto", True])
@pytest.mark.parametrize("masked", [False, True])
def test_bert_with_dropout_passes_its_checks(masked, graphs, caplog):
    transformers = pytest.importorskip("transformers")
    caplog.set_level(logging.INFO, "balanced")

    def loss_fn(model, batch):
        logits = model(input_ids=batch[0], attention_mask=torch.ones_like(batch[0]) if masked else None).logits
        return F.cross_entropy(logits, batch[1], reduction="sum"), len(logits)

    for seed in range(3):
        torch.manual_seed(seed)
        config = transformers.BertConfig(vocab_size=99, hidden_size=128, num_attention_heads=2, num_hidden_layers=2)
        config.attention_probs_dropout_prob = 0.5
        model = transformers.BertForSequenceClassification(config)
        step = BalancedStep(model, loss_fn, torch.optim.AdamW, GPUS, graphs=graphs, precision="bf16")
        for _ in range(6):
            step((torch.randint(99, (4, 32)), torch.randint(2, (4,))))
        assert spies.graph_count(step) == 2, verdicts(caplog)
