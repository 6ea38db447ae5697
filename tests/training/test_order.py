"""The sample order is torch.randperm's, which stored runs rely on, at a small part of its memory."""

import tracemalloc

import pytest
import torch

from balanced.training.loading import permutation
from balanced.training.loading.order import Order
from balanced.utils.seeding import mix


def released(samples, epoch, seed=7):
    return torch.randperm(samples, generator=torch.Generator().manual_seed(mix(seed, "epoch", epoch))).tolist()


def flat(batches):
    return [index for _, indices in batches for index in indices]


@pytest.mark.parametrize("samples", [1, 2, 97, 1024, 5003])
@pytest.mark.parametrize("traced", [False, True])
def test_every_epoch_is_in_the_released_order(monkeypatch, samples, traced):
    if traced:  # as for a large set, in many blocks and windows
        for name, value in {"_SMALL": 0, "_BLOCK": 256, "_FIRST_WINDOW": 32}.items():
            monkeypatch.setattr(permutation, name, value)
    order, expected = Order(samples, 48, 7, True), released(samples, 0) + released(samples, 1)
    steps = order.steps_per_epoch
    assert flat(order.batches(0, 2 * steps)) == expected
    assert flat(order.batches(steps // 2, steps)) == expected[steps // 2 * 48 : samples]
    assert order.indices(0) == expected[: min(48, samples)]


def test_a_large_set_is_in_the_released_order_wherever_a_run_resumes():
    samples = 2_500_001
    expected = released(samples, 0)
    for step in 0, 1048, 2499:
        batches = Order(samples, 1000, 7, True).batches(step, step + 2)
        assert flat(batches) == expected[step * 1000 : (step + 2) * 1000]


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_order_of_100_million_samples_is_small(monkeypatch, shuffle):
    for name in "randperm", "arange":  # tracemalloc sees NumPy's memory, and not torch's
        monkeypatch.delattr(torch, name)
    tracemalloc.start()
    try:
        indices = flat(Order(10**8, 64, 0, shuffle).batches(0, 100))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert indices[:2] == ([76376683, 43926790] if shuffle else [0, 1]) and peak < 40 * 2**20
