"""A `WholeBatchLoss` trains as a plain loop on the whole batch does, under every strategy."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from balanced import BalancedStep, WholeBatchLoss
from balanced.launch.spawn import run_in_children
from balanced.utils.errors import RunError
from tests.support import simulated, stream_order
from tests.support.coupled import PROBLEMS, SGD, SPLITS, Towers, assert_same, embed, info_nce, plain_loop, under
from tests.support.ranks import in_ranks

CPUS = [torch.device("cpu")] * 3
ONE_PROCESS = ["single", "dp", "balanced_gather", "balanced"]
INFO_NCE = PROBLEMS["info_nce"]
LBFGS = partial(torch.optim.LBFGS, lr=0.1, max_iter=3)


class OutOfMemory:
    """`function`, which runs out of memory in these of its calls: at once, or when a gradient comes back."""

    def __init__(self, function, calls, in_backward=False):
        self.function, self.calls, self.in_backward, self.made, self.raised = function, calls, in_backward, 0, 0

    def __call__(self, model, value):
        result = self.function(model, value)
        if self.in_backward and not torch.is_grad_enabled():
            return result
        self.made += 1
        if self.made in self.calls:
            result[0].register_hook(self.fail) if self.in_backward else self.fail()
        return result

    def fail(self, *_):
        self.raised += 1
        raise torch.OutOfMemoryError("planted")


def sizes_for(name):
    return (12, 12, 7) if name == "batchnorm" else (12, 7, 2, 12)


@cache
def expected(name, accumulate=1):
    return plain_loop(PROBLEMS[name], accumulate, sizes_for(name))


def exact_cases(strategy):
    uneven, idle_first, idle_second = SPLITS.values()
    for name in PROBLEMS:
        cuts = [(uneven, 1), (idle_first, 3)] + [(idle_first, 1), (idle_second, 3)] * (name != "clip")
        few = strategy in ("single", "dp") or (strategy == "ddp" and name not in ("info_nce", "batchnorm"))
        for split, accumulate in cuts[:2] if few else cuts:
            # dp keeps torch's BatchNorm, and under ddp a rank does not follow the writes of others within a step.
            if (strategy, name) != ("dp", "batchnorm") and (strategy, name, accumulate) != ("ddp", "counting", 3):
                yield name, split, accumulate


@pytest.mark.parametrize(("strategy", "name"), list(product(ONE_PROCESS, PROBLEMS)))
def test_one_process(strategy, name):
    if not (cases := [case for case in exact_cases(strategy) if case[0] == name]):
        pytest.skip("dp keeps torch's BatchNorm")
    for _, split, accumulate in cases:
        got = under(strategy, PROBLEMS[name], CPUS, split, accumulate, sizes=sizes_for(name))
        assert_same(got, expected(name, accumulate))


def faults(strategy, world=None):
    """Each place at which memory may run out, with one micro-batch and with two. Of several ranks one fails."""
    rank = world.rank if world else None
    for accumulate, name in (1, "info_nce"), (2, "info_nce"), (2, "dice"), (1, "clip"):
        problem, shards = PROBLEMS[name], accumulate * (1 if world or strategy == "single" else 3)
        step = shards * accumulate  # calls of forward, in its one pass or two
        places = [("forward", 1, [1], False), ("loss", 0, [2], False), ("loss", 0, [1], True)]
        places += [("forward", 2, [step], False), ("forward", 0, [shards], True), ("loss", 0, [5], False)]
        chosen = places[3:4] if name != "info_nce" else places[accumulate - 1 :: 2] if world else places
        for part, failing, calls, in_backward in chosen:
            planted = OutOfMemory(getattr(problem, part), calls if rank in (None, failing) else [], in_backward)
            got = under(
                strategy, replace(problem, **{part: planted}), CPUS, (2, 7, 3), accumulate, world, sizes_for(name)
            )
            assert planted.raised == len(planted.calls)
            yield name, got


@pytest.mark.parametrize("strategy", ONE_PROCESS)
def test_after_running_out_of_memory(strategy):
    for name, got in faults(strategy):
        assert_same(got, expected(name))


class Recorded:
    """A forward pass that draws from every kind of generator, and keeps what it gave for each shard."""

    def __init__(self):
        self.own, self.seen = torch.Generator(), defaultdict(list)

    def __call__(self, model, shard):
        a, b = embed(model, shard)
        b = b + random.random() + np.random.rand() + torch.rand((), generator=self.own)
        self.seen[shard[0].sum().item()].append(torch.cat([a, b]).detach())
        return a, b


def draws(strategy, world=None):
    def noisy_loss(model, features):
        drawn.append(torch.rand(()).item())
        return info_nce(model, features)

    forward, drawn = Recorded(), []
    problem = replace(INFO_NCE, model=partial(Towers, dropout=0.5), forward=forward, loss=noisy_loss)
    problem = replace(problem, batch=lambda rows, _: INFO_NCE.batch(rows, torch.Generator().manual_seed(0)))
    under(strategy, problem, CPUS, (4, 5, 3), 2, world, (12, 12), partial(torch.optim.SGD, lr=0))
    return list(forward.seen.values()), drawn


def assert_same_draws(shards, drawn):
    assert shards and len(set(drawn)) == len(drawn)
    for first, second, next_step, its_second, _evaluation in shards:
        assert first.equal(second) and next_step.equal(its_second)
        rows = len(first) // 2
        assert not first[:rows].equal(next_step[:rows]) and not first[rows:].equal(next_step[rows:])


@pytest.mark.parametrize("strategy", ONE_PROCESS)
def test_both_passes_draw_the_same_numbers_and_the_next_step_others(strategy):
    assert_same_draws(*draws(strategy))


def test_with_dropout_one_device_gives_a_plain_loop_s_weights():
    problem = replace(INFO_NCE, model=partial(Towers, dropout=0.5), by_micro_batch=True)
    assert_same(under("single", problem, CPUS, None, 3), plain_loop(problem, 3))


def calls(strategy, accumulate, world=None):
    made = Counter()

    def counted(part, model, value):
        made[part.__name__, torch.is_grad_enabled()] += model.training
        return part(model, value)

    problem = replace(INFO_NCE, forward=partial(counted, embed), loss=partial(counted, info_nce))
    under(strategy, problem, CPUS, (4, 4, 4), accumulate, world, (12,))
    return dict(+made)


@pytest.mark.parametrize("strategy", ONE_PROCESS)
def test_one_micro_batch_takes_one_pass_and_the_loss_is_taken_once(strategy):
    shards = 1 if strategy == "single" else 3
    assert calls(strategy, 1) == {("embed", True): shards, ("info_nce", True): 1}
    assert calls(strategy, 2) == {("embed", False): 2 * shards, ("embed", True): 2 * shards, ("info_nce", True): 1}


def checkpointed(model, shard):
    return checkpoint(model.image, shard[0], use_reentrant=False), model.text(shard[1])


CHECKPOINTED = replace(PROBLEMS["batchnorm"], forward=checkpointed)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_checkpointed_batchnorm_a_closure_and_no_recovery(accumulate):
    got = under("balanced", CHECKPOINTED, CPUS, (0, 5, 7), accumulate, sizes=(12,))
    state, losses = plain_loop(CHECKPOINTED, accumulate, (12,))
    if accumulate > 1:  # a recomputation updates the running statistics again, and the plain loop's come later
        state, losses = {key: value for key, value in state.items() if "running" not in key}, losses[:1]
    assert_same((got[0], got[1][: len(losses)]), (state, losses))
    for strategy in "single", "balanced":
        options = {"sizes": (12, 7), "optimizer": LBFGS}
        assert_same(under(strategy, INFO_NCE, CPUS, (2, 7, 3), accumulate, **options), plain_loop(INFO_NCE, **options))
        got = under(strategy, PROBLEMS["counting"], CPUS, (2, 7, 3), accumulate, None, (12, 7, 2, 12), recover=False)
        assert_same(got, expected("counting", accumulate))


def too_large(strategy, world=None):
    planted = OutOfMemory(info_nce, range(100))
    with pytest.raises(RunError, match="all 12 rows on device 0, so more micro-batches cannot help"):
        under(strategy, replace(INFO_NCE, loss=planted), CPUS, (2, 7, 3), 1, world)
    return planted.raised


@pytest.mark.parametrize("strategy", ["single", "balanced"])
def test_a_loss_that_cannot_fit_is_not_retried_for_ever(strategy):
    assert too_large(strategy) == 3


def everything_under_ddp(devices, world):
    exact = [
        (name, accumulate, under("ddp", PROBLEMS[name], devices, split, accumulate, world, sizes_for(name)))
        for name, split, accumulate in exact_cases("ddp")
    ]
    exact += [(name, 1, got) for name, got in faults("ddp", world)]
    planted = OutOfMemory(embed, [1] * (world.rank == 1))  # while the others wait in BatchNorm
    under("ddp", replace(PROBLEMS["batchnorm"], forward=planted), devices, (2, 7, 3), 1, world, (12,))
    closure = under("ddp", INFO_NCE, devices, (0, 5, 7), 2, world, (12, 7), LBFGS)
    return exact, closure, draws("ddp", world), [calls("ddp", n, world) for n in (1, 2)], too_large("ddp", world)


def test_ddp_on_every_rank():
    for rank, (exact, closure, drawn, made, failed_losses) in enumerate(in_ranks(everything_under_ddp, CPUS)):
        for name, accumulate, got in exact:
            assert_same(got, expected(name, accumulate))
        assert_same(closure, plain_loop(INFO_NCE, sizes=(12, 7), optimizer=LBFGS))
        assert_same_draws(*drawn)
        loss = {} if rank else {("info_nce", True): 1}
        assert made == [{("embed", True): 1} | loss, {("embed", False): 2, ("embed", True): 2} | loss]
        assert failed_losses == (0 if rank else 3)


def on_distinct_devices(rank, fail):
    devices, cuts = simulated.install(3), [("batchnorm", (0, 5, 7), 1), ("queue", (2, 7, 3), 3)]
    cases = list(product(("balanced_gather", "balanced"), cuts))
    for strategy, (name, split, accumulate) in cases:
        got = under(strategy, PROBLEMS[name], devices, split, accumulate, sizes=sizes_for(name))
        assert_same(got, expected(name, accumulate))
    return len(cases)


def on_simulated_streams(rank, fail):
    a, b = simulated.install(2)
    stream_order.install()
    cases = [("batchnorm", [a, a, b], 0, 1), ("info_nce", [a, a, b], 2, 2), ("counting", [a, b, b], 0, 2)]
    for name, devices, cap, accumulate in cases:
        problem = PROBLEMS[name]
        model, batches = problem.build((12,) * 6)  # past the steps in which the host waits for checksums
        step = BalancedStep(
            model, WholeBatchLoss(problem.forward, problem.loss), SGD, devices, cap, accumulate=accumulate
        )
        for batch in batches:
            step([tensor.to(a) for tensor in batch]).item()
        step.evaluate([batch])
        assert not stream_order.races, (name, devices, cap, accumulate, stream_order.races)
    return len(cases)


@pytest.mark.parametrize(("check", "count"), [(on_distinct_devices, 4), (on_simulated_streams, 3)])
def test_no_tensor_is_on_the_wrong_device_and_no_streams_race(check, count):
    assert run_in_children(check, 1) == count
