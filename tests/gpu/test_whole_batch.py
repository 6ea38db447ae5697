"""A `WholeBatchLoss` on a GPU: its streams, its generators, NCCL, and the memory of a large batch."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks import contrastive
from tests.gpu.test_gpu import LISTS
from tests.support.coupled import PROBLEMS, Towers, assert_same, embed, under
from tests.support.ranks import in_ranks
from tests.whole_batch.test_exact import ONE_PROCESS, exact_cases, expected, sizes_for

pytestmark = pytest.mark.gpu


def exact_runs(strategy, devices, world=None):
    return [
        (name, accumulate, under(strategy, PROBLEMS[name], devices, split, accumulate, world, sizes_for(name)))
        for name, split, accumulate in exact_cases(strategy)
        if name != "clip"  # transformers takes its softmax in fp32, which rounds differently on the CPU
    ]


@pytest.mark.parametrize("devices", LISTS)
@pytest.mark.parametrize("strategy", ONE_PROCESS)
def test_one_process_is_exact(strategy, devices):
    for name, accumulate, got in exact_runs(strategy, [torch.device(each) for each in devices]):
        assert_same(got, expected(name, accumulate))


@pytest.mark.parametrize("nccl", [False, True])
def test_ddp_is_exact(nccl):
    for name, accumulate, got in in_ranks(partial(exact_runs, "ddp"), ["cuda:0"] * 3, nccl)[0]:
        assert_same(got, expected(name, accumulate))


@pytest.mark.parametrize("strategy", ONE_PROCESS)
def test_both_passes_draw_the_same_masks(strategy):
    seen = {}

    def recorded(model, shard):
        features = embed(model, shard)
        seen.setdefault(shard[0].sum().item(), []).append(features[0].detach().cpu())
        return features

    problem = replace(PROBLEMS["info_nce"], model=partial(Towers, dropout=0.5), forward=recorded)
    frozen = partial(torch.optim.SGD, lr=0)
    under(strategy, problem, [torch.device("cuda:0")] * 3, (4, 4, 4), 2, sizes=(12,), optimizer=frozen)
    assert seen and all(first.equal(second) and not first.equal(unmasked) for first, second, unmasked in seen.values())


def test_a_minilm_trains_on_16384_pairs_under_8_gib_a_device():
    assert max(contrastive.peaks(contrastive.MINILM, [torch.device("cuda:0")] * 4)) < 8 * 2**30
