"""Shares of a batch and of the optimizer's state, on random cases."""

import random

import pytest
import torch

from balanced.core.split import Chunker, Splitter, chunked
from balanced.optim.partition import assign


@pytest.mark.parametrize(
    ("batch", "cap", "split"),
    [
        (8, 2, [2, 3, 3]),
        (158, 1, [1, 32, 32, 31, 31, 31]),
        (8, 0, [0, 4, 4]),
        (7, 2, [2, 3, 2]),
        (1, 0, [0, 1, 0]),
        (100, 50, [50, 50]),
        (64, 2, [2, 21, 21, 20]),
        (9, 0, [9]),
        (10, None, [3, 3, 2, 2]),
    ],
)
def test_shares(batch, cap, split):
    assert Splitter(len(split), cap).shares(batch) == split


def test_accumulation_cuts_each_share():
    assert Splitter(3, 4, accumulate=2).micro_batches(16) == [[2, 3, 3], [2, 3, 3]]


@pytest.mark.parametrize("seed", range(200))
def test_every_row_is_used_once_and_short_batches_give_no_device_more(seed):
    draw = random.Random(seed)
    devices, accumulate = draw.randint(1, 8), draw.randint(1, 5)
    split = (*(draw.randint(0, 9) for _ in range(devices - 1)), draw.randint(1, 9))
    full = sum(split)
    splitter = Splitter(devices, *((None, split) if seed % 2 else (draw.randint(0, 6), None)), accumulate)
    assert not seed % 2 or splitter.shares(full) == list(split)
    for size in range(1, full + 1):
        shares, table = splitter.shares(size), splitter.micro_batches(size)
        assert all(short <= long for short, long in zip(shares, splitter.shares(full), strict=True))
        assert [row for micro in splitter.rows(size) for span in micro for row in range(size)[span]] == [*range(size)]
        assert [sum(column) for column in zip(*table, strict=True)] == shares
        assert all(
            rows <= -(-share // accumulate) for micro in table for rows, share in zip(micro, shares, strict=True)
        )
        assert [sum(m) for m in table] == [len(p) for p in torch.arange(size).tensor_split(accumulate) if len(p)]


def test_dp_cuts_as_torch_does():
    for size in range(1, 30):
        for devices in range(1, 7):
            assert [n for n in chunked(size, devices) if n] == [len(c) for c in torch.arange(size).chunk(devices)]
    assert Chunker(4, accumulate=2).shares(10) == [4, 4, 2, 0]


@pytest.mark.parametrize("seed", range(100))
def test_every_element_has_one_owner_in_proportion_to_free_memory(seed):
    draw = random.Random(seed)
    sizes = [draw.choice([0, 1, 7, 100, 5000]) for _ in range(draw.randint(1, 12))]
    state_split = [*(draw.randint(0, 3) for _ in range(draw.randint(0, 5))), 1]
    divisible = [seed % 2 == 0 or draw.random() < 0.5 for _ in sizes]
    layer_groups = [draw.randrange(1 + seed % 3) for _ in sizes]
    parts, held = assign(sizes, divisible, state_split, layer_groups), [0] * len(state_split)
    for tensor, size in enumerate(sizes):
        own = [part for part in parts if part.tensor == tensor]
        assert [i for part in own for i in range(size)[part.span or slice(None)]] == [*range(size)]
        assert own and (divisible[tensor] or len(own) == 1)
        assert [part.owner for part in own] == sorted({part.owner for part in own})  # state is joined in that order
        for part in own:
            held[part.owner] += len(range(size)[part.span or slice(None)])
    assert all(weight or not elements for weight, elements in zip(state_split, held, strict=True))
    if all(divisible):
        assert all(
            abs(n - sum(sizes) * r / sum(state_split)) <= 8 * len(state_split) * len(set(layer_groups))
            for n, r in zip(held, state_split, strict=True)
        )
