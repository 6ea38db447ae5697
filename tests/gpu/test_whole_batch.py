"""A `WholeBatchLoss` on a GPU: its streams, its generators, CUDA graphs, NCCL, and the memory of a large batch."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from balanced import BalancedStep, WholeBatchLoss
from balanced.training.contrastive import Contrastive
from benchmarks import contrastive, links
from tests.gpu.test_gpu import LISTS
from tests.support.coupled import PROBLEMS, Towers, assert_same, embed, plain_loop, under
from tests.support.ranks import in_ranks
from tests.whole_batch import test_sharded
from tests.whole_batch.test_exact import ONE_PROCESS, checkpointed, exact_cases, expected, sizes_for

pytestmark = pytest.mark.gpu
GPUS = [torch.device("cuda:0")] * 3
SIZES = (12,) * 6 + (7, 12)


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


@pytest.mark.parametrize("nccl", [False, True])
def test_fsdp_is_exact(nccl):
    names = "blocks", *test_sharded.FEW
    test_sharded.assert_exact(in_ranks(partial(test_sharded.exact_runs, names), ["cuda:0"] * 3, nccl)[0])


@pytest.mark.parametrize("strategy", ONE_PROCESS)
def test_both_passes_draw_the_same_masks(strategy):
    seen = {}

    def recorded(model, shard):
        features = embed(model, shard)
        seen.setdefault(shard[0].sum().item(), []).append(features[0].detach().cpu())
        return features

    problem = replace(PROBLEMS["info_nce"], model=partial(Towers, dropout=0.5), forward=recorded)
    frozen = partial(torch.optim.SGD, lr=0)
    under(strategy, problem, GPUS, (4, 4, 4), 2, sizes=(12,), optimizer=frozen)
    assert seen and all(first.equal(second) and not first.equal(unmasked) for first, second, unmasked in seen.values())


@pytest.mark.parametrize("devices", LISTS[:2])
@pytest.mark.parametrize(("split", "accumulate"), [((2, 7, 3), 1), ((0, 6, 6), 3), ((1, 9, 2), 3)])
def test_replayed_steps_are_exact(devices, split, accumulate):
    for problem in map(PROBLEMS.get, ["info_nce", "batchnorm", "counting"]):
        problem = replace(problem, model=partial(with_dense_text, problem.model))
        got = under("balanced", problem, list(map(torch.device, devices)), split, accumulate, None, SIZES, graphs=True)
        assert_same(got, plain_loop(problem, accumulate, SIZES))


def with_dense_text(make):
    """The backward pass of an EmbeddingBag cannot be captured."""
    model = make()
    model.text = nn.Sequential(nn.Embedding(11, 2), nn.Flatten(), nn.Linear(6, 4))
    return model


def trained(model, task, batches, precision="fp64", **options):
    step = BalancedStep(model, task, partial(torch.optim.SGD, lr=0.02), GPUS, precision=precision, **options)
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.manual_seed(0)
    for batch in batches:
        step(batch)
    return nn.utils.parameters_to_vector(model.parameters()).detach() - before


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("bf16", {}),
        ("fp16", {"accumulate": 2}),
        ("fp32", {"accumulate": 4}),
        ("fp32", {"recompute": True}),
        ("fp32", {"recompute": True, "accumulate": 2}),
    ],
)
def test_bert_with_dropout_and_padding_replays_what_it_does_eagerly(precision, options, caplog):
    def moved(graphs):
        torch.manual_seed(0)
        model, ids = contrastive.encoder(100, 64, 2).train(), torch.randint(100, (8, 2, 12, 16))
        mask = (torch.arange(16) < torch.arange(4, 16)[:, None]).long()
        batches = [[{"input_ids": side, "attention_mask": mask} for side in pair] for pair in ids]
        return trained(model, Contrastive(), batches, precision, graphs=graphs, **options)

    with caplog.at_level("INFO", "balanced"), links.packed():
        eager, replayed = moved(False), moved("auto")
    assert "CUDA graphs: yes" in caplog.text and "CUDA graphs: no" not in caplog.text
    assert (replayed - eager).norm() < (1e-3 if precision == "fp32" else 3e-2) * eager.norm()


def test_dropout_under_the_user_s_own_checkpoint_runs_eagerly(caplog):
    def moved(graphs):
        problem = replace(PROBLEMS["info_nce"], model=partial(with_dense_text, partial(Towers, dropout=0.5)))
        model, batches = problem.build(SIZES)
        return trained(model, WholeBatchLoss(checkpointed, problem.loss), batches, graphs=graphs)

    torch.testing.assert_close(moved("auto"), moved(False), rtol=1e-9, atol=1e-14)
    assert "CUDA graphs: no" in caplog.text


def test_a_minilm_trains_on_16384_pairs_under_8_gib_a_device():
    """The card is capped too, as the peaks do not count what the graphs' pools hold between passes."""
    torch.cuda.set_per_process_memory_fraction(4 * 8 * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        print(peaks := contrastive.peaks(contrastive.MINILM, GPUS[:1] * 4))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert max(peaks) < 8 * 2**30
