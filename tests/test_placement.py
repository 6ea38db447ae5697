"""On distinct simulated devices, a tensor left on the wrong one is an error."""

from unittest import mock

import pytest
import simulated
from scenarios import SCENARIOS, assert_matches, run
from wrapper_cases import check_random_case

from balanced import transfer
from balanced.devices import Lane
from balanced.training.launch import run_in_children


def strategies_are_exact(rank, fail):
    devices, checked = simulated.install(3), 0
    for name in "uneven", "device 0 idle", "accumulation", "whole tensors", "batchnorm, device 0 idle":
        for strategy in "dp", "balanced_gather", "balanced":
            if not (strategy == "dp" and SCENARIOS[name].batchnorm):
                assert_matches(run(strategy, SCENARIOS[name], devices), SCENARIOS[name])
                checked += 1
    return checked


def wrapper_is_exact(rank, fail):
    devices = simulated.install(5)
    return sum(check_random_case(seed, lambda count: devices[:count]) for seed in range(20))


def planted_faults_are_caught(rank, fail):
    devices = simulated.install(3)
    faults = [
        mock.patch.object(Lane, "load", lambda self, tensor: tensor.to(devices[0])),
        mock.patch.object(transfer, "fetch", lambda tensor, source, target: tensor),
        mock.patch("balanced.step.replica.copies", lambda tensors, *_: [t.detach().clone() for t in tensors]),
    ]
    for fault in faults:
        with fault, pytest.raises(RuntimeError, match="same device"):
            run("balanced", SCENARIOS["uneven"], devices)
    return len(faults)


@pytest.mark.parametrize(
    ("check", "count"), [(strategies_are_exact, 14), (wrapper_is_exact, 20), (planted_faults_are_caught, 3)]
)
def test_on_distinct_devices(check, count):
    assert run_in_children(check, 1) == count
