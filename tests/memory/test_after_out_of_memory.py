"""A pass that ran out of memory leaves nothing behind for the retry to run on top of."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock
from weakref import WeakSet

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from balanced.strategies.fsdp.unit import Unit
from balanced.utils.errors import RunError
from tests.support.coupled import info_nce, under
from tests.support.ranks import in_ranks
from tests.support.scenarios import Scenario, run
from tests.support.sharded import Stack, out_of_memory
from tests.whole_batch.test_exact import OutOfMemory
from tests.whole_batch.test_sharded import stack

CPUS = [torch.device("cpu")] * 2
SHARE = 6  # rows: half of the batch


def alive(storages):
    return sum(not storage.expired() for storage in storages)


class Branching(Stack):
    """With `SHARE` rows or more, its backward pass fails while a side branch is still waiting for its turn."""

    def __init__(self, failed, seen):
        super().__init__()
        self.note, self.look = failed.append, lambda: seen.append(alive(failed))

    def forward(self, ids):
        if len(ids) < SHARE:
            self.look()
        return super().forward(ids)

    def through(self, block, x):
        x = x.tanh()
        side, main = x.sin(), block(x).cos()
        if len(x) >= SHARE and main.requires_grad:
            self.note(StorageWeakRef(x.untyped_storage()))
            main.register_hook(out_of_memory)
        return side + main


def activations_in_the_retry(strategy, devices, world=None):
    failed, seen = [], []
    run(strategy, Scenario(partial(Branching, failed, seen), sizes=(12,)), devices, world)
    return len(failed), seen


@pytest.mark.parametrize("strategy", ["single", "dp", "balanced_gather", "balanced"])
def test_the_retry_starts_without_the_failed_pass_s_activations(strategy):
    failed, seen = activations_in_the_retry(strategy, CPUS)
    assert failed and seen and not any(seen)


def leftovers_at_each_build(devices, world):
    """For each failing run, how many earlier units and activations are alive whenever a unit gets its memory."""
    units, old, found, fill, to_empty = WeakSet(), [], [], Unit.fill, Unit.to_empty

    def noting(unit):
        fill(unit)
        units.add(unit)

    def looking(unit, device):
        found[-1].append(len(units) + alive(old))
        return to_empty(unit, device=device)

    def forward(model, shard):
        features = tuple(model(side).tanh() for side in shard)
        old.extend(StorageWeakRef(each.untyped_storage()) for each in features)
        return tuple(each.mean(1) for each in features)

    def whole_batch(**planted):
        under("fsdp", replace(stack(Stack), **{"forward": forward} | planted), devices, None, 1, world, (12,))

    for failing in (
        partial(run, "fsdp", Scenario(partial(Branching, old, []), sizes=(12,)), devices, world),
        partial(whole_batch, loss=OutOfMemory(info_nce, [1])),
        partial(whole_batch, forward=OutOfMemory(forward, [1], in_backward=True)),
    ):
        found.append([])
        gc.collect()
        with mock.patch.multiple(Unit, fill=noting, to_empty=looking):
            failing()
    return found


def no_room_for_the_shards(devices, world):
    def failing(model, shard):
        stays_full.enter_context(mock.patch.object(Unit, "to_empty", side_effect=torch.OutOfMemoryError))
        out_of_memory()

    with ExitStack() as stays_full, pytest.raises(RunError) as error:
        run("fsdp", Scenario(Stack, sizes=(12,)), devices, world, wrap=lambda _: failing)
    return str(error.value)


def in_a_rank(devices, world):
    seen = [activations_in_the_retry(strategy, devices, world) for strategy in ("ddp", "fsdp")]
    leftovers = leftovers_at_each_build(devices, world)
    return {"retries": seen, "leftovers": leftovers, "error": no_room_for_the_shards(devices, world)}


@pytest.fixture(scope="module")
def rank0():
    return in_ranks(in_a_rank, CPUS)[0]


def test_a_rank_s_retry_starts_without_them_too(rank0):
    for failed, seen in rank0["retries"]:
        assert failed and seen and not any(seen)


def test_fsdp_frees_its_old_shards_before_it_makes_new_ones(rank0):
    assert rank0["leftovers"] == [[0] * 10] * 3  # five units, built at the start and after the failure


def test_fsdp_says_so_if_the_new_shards_do_not_fit(rank0):
    assert "Out of memory for its shards" in rank0["error"]
