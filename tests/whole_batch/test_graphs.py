"""A `WholeBatchLoss` replayed, on graphs that are recorded on the CPU. tests/gpu has the real ones."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from balanced import BalancedStep, WholeBatchLoss
from balanced.utils.errors import GraphError
from benchmarks import links
from tests.support import spies
from tests.support.coupled import PROBLEMS, SGD, Towers, assert_same, embed, info_nce, plain_loop, under
from tests.support.cpu_graphs import RecordedGraph, graphs_on_the_cpu
from tests.support.scenarios import fused_adam
from tests.whole_batch.test_exact import CHECKPOINTED, CPUS, INFO_NCE, OutOfMemory, checkpointed

SIZES = (12,) * 5 + (11, 7, 12)  # with 11 rows some replicas replay, and others do not
CUTS = [((2, 7, 3), 1), ((0, 6, 6), 3)]


@pytest.fixture(autouse=True)
def cpu_graphs():
    with graphs_on_the_cpu():
        yield


def replayed(problem, split, accumulate, graphs=True, sizes=SIZES):
    before = RecordedGraph.replays
    result = under("balanced", problem, CPUS, split, accumulate, None, sizes, graphs=graphs, recover=False)
    assert RecordedGraph.replays - before >= 2 * len(sizes)
    return result


@pytest.mark.parametrize(("split", "accumulate"), CUTS)
@pytest.mark.parametrize("name", ["info_nce", "dice", "batchnorm", "queue", "counting"])
def test_replayed_steps_are_exact(name, split, accumulate):
    assert_same(replayed(PROBLEMS[name], split, accumulate), plain_loop(PROBLEMS[name], accumulate, SIZES))


@pytest.mark.parametrize(("split", "accumulate"), [((2, 6, 4), 2), ((1, 8, 3), 4), ((2, 7, 3), 3)])
@pytest.mark.parametrize("name", ["info_nce", "batchnorm"])
def test_the_last_micro_batch_goes_on_from_its_first_pass(name, split, accumulate):
    """Some devices have no rows in it, or no others, or another shape in their first."""
    sizes = (12,) * 7
    assert_same(replayed(PROBLEMS[name], split, accumulate, sizes=sizes), plain_loop(PROBLEMS[name], accumulate, sizes))


def embed_times_a_count(model, shard, read=lambda count: count):
    """Its backward pass reads the buffer that each forward pass advances."""
    model.calls += model.training
    a, b = embed(model, shard)
    return (a * read(model.calls) / 8).tanh(), b


def test_the_last_micro_batch_runs_again_if_forward_writes_a_buffer():
    ours, sizes = replace(PROBLEMS["counting"], forward=embed_times_a_count), (12,) * 7
    plain = replace(ours, forward=partial(embed_times_a_count, read=torch.clone))
    assert_same(replayed(ours, (2, 6, 4), 2, sizes=sizes), plain_loop(plain, 2, sizes))


def test_checkpointed_batchnorm_counts_alike_in_replayed_and_eager_replicas():
    assert_same(replayed(CHECKPOINTED, (2, 7, 3), 1), plain_loop(CHECKPOINTED, sizes=SIZES))


def tied(model, features):
    return info_nce(model, (features[0], features[1] + model.text.weight[:2].sum(0)))


@pytest.mark.parametrize(("split", "accumulate"), [((0, 5, 7), 1), ((2, 7, 3), 2)])
def test_weights_that_both_parts_use_count_once_on_separate_devices(split, accumulate):
    problem = replace(INFO_NCE, loss=tied)
    with links.threads():
        assert_same(replayed(problem, split, accumulate, "auto"), plain_loop(problem, sizes=SIZES))


class Changing:
    """From its sixth call on it has a fixed temperature, and from its tenth it trains one tower."""

    def __init__(self):
        self.calls = 0

    def __call__(self, model, features):
        self.calls += model.training
        a, b = features[0], features[1].detach() if self.calls >= 10 else features[1]
        return info_nce(model, (a, b)) if self.calls < 6 else ((a @ b.T).logsumexp(1).sum() / self.calls, len(a))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_loss_stays_eager_and_may_change_what_it_trains(accumulate):
    problem, sizes = PROBLEMS["counting"], (12,) * 13
    got = replayed(replace(problem, loss=Changing()), (2, 7, 3), accumulate, "auto", sizes)
    assert_same(got, plain_loop(replace(problem, loss=Changing()), accumulate, sizes))


@pytest.mark.parametrize(("accumulate", "halves"), [(1, 2), (2, 5), (4, 11)])
def test_a_steady_step_replays_forward_twice_but_for_the_last_micro_batch_and_the_update(accumulate, halves):
    model, batches = INFO_NCE.build((12,) * 7)
    model, batches = model.float(), [(images.float(), texts) for images, texts in batches]
    task, calls = WholeBatchLoss(embed, info_nce), Counter()
    step = BalancedStep(model, task, fused_adam, CPUS, accumulate=accumulate, graphs=True, recover=False)
    model.image.register_forward_hook(lambda *_: calls.update(["forward"]))
    for batch in batches[:6]:
        step(batch)
    before, _ = RecordedGraph.replays, calls.clear()
    with spies.calls_of("optimizer graph capture") as capture:
        step(batches[6])
    assert not calls and not capture.called
    assert 3 * halves < RecordedGraph.replays - before <= 3 * halves + 6


class Ramp(Towers):
    """Each call moves a Python number that its output depends on."""

    calls = 0


def embed_on_a_ramp(model, shard):
    model.calls += model.training
    return embed(model, (shard[0] * (1 + model.calls // 4), shard[1]))


def embed_with_a_wait(model, shard):
    return embed(model, (shard[0] * (1 + 0 * shard[0].sum().item()), shard[1]))


@pytest.mark.parametrize("forward", [embed_on_a_ramp, embed_with_a_wait])
def test_under_auto_a_forward_that_cannot_be_replayed_takes_one_eager_pass(forward, caplog):
    problem, before = replace(INFO_NCE, model=Ramp, forward=forward), RecordedGraph.replays
    got = under("balanced", problem, CPUS, (2, 7, 3), 1, None, SIZES, graphs="auto", recover=False)
    assert_same(got, plain_loop(problem, sizes=SIZES))
    assert RecordedGraph.replays == before and caplog.text.count("CUDA graphs: no") == 1


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_capture_that_fails_ends_only_a_run_that_asked_for_graphs(accumulate):
    problem = replace(INFO_NCE, forward=embed_with_a_wait)
    run = partial(under, "balanced", problem, CPUS, (2, 7, 3), accumulate, None, SIZES, recover=False)
    assert_same(run(graphs="declared"), plain_loop(problem, sizes=SIZES))
    with pytest.raises(GraphError, match="cannot be captured"):
        run(graphs=True)


def test_a_loss_that_runs_out_of_memory_between_two_halves(monkeypatch):
    monkeypatch.setattr("balanced.engine.engine.check_headroom", lambda *_: None)
    planted = OutOfMemory(info_nce, [5])
    got = under("balanced", replace(INFO_NCE, loss=planted), CPUS, (2, 7, 3), 1, None, (12,) * 9, graphs=True)
    assert_same(got, plain_loop(INFO_NCE, sizes=(12,) * 9))
    assert planted.raised == 1


def test_graphs_that_leave_the_loss_no_room_are_given_up(monkeypatch, caplog):
    monkeypatch.setattr("balanced.engine.engine.check_headroom", lambda *_: None)
    problem = replace(INFO_NCE, loss=OutOfMemory(info_nce, [5]))
    got = under("balanced", problem, CPUS, (2, 7, 3), 2, None, (12,) * 6, graphs="auto")
    assert_same(got, plain_loop(INFO_NCE, sizes=(12,) * 6))
    assert "leaves too little for the loss" in caplog.text


class Dropping(Towers):
    def __init__(self):
        super().__init__(dropout=1e-12)


class Sparse(Towers):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(12, 4, sparse=True)


def with_a_table(model, features):
    return info_nce(model, (features[0] + model.table(torch.arange(len(features[0]))), features[1]))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": Dropping, "forward": checkpointed}, "backward pass of a WholeBatchLoss draws"),
        ({"model": Sparse, "loss": with_a_table}, "sparse"),
    ],
)
def test_what_no_graph_can_hold_is_named(changes, reason, caplog):
    problem, sgd = replace(INFO_NCE, **changes), partial(SGD, weight_decay=0, momentum=0)
    got = under("balanced", problem, CPUS, (0, 5, 7), 2, None, SIZES[:3], sgd, graphs="auto", recover=False)
    assert_same(got, plain_loop(problem, sizes=SIZES[:3], optimizer=sgd))
    assert reason in caplog.text
