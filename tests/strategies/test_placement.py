"""On simulated devices, a tensor left on the wrong one is an error, and so is a missing order between streams."""

from functools import partial
from itertools import product

import pytest
import torch
from torch import nn
from torch.optim import LBFGS, SGD

from balanced import BalancedStep
from balanced.launch.spawn import run_in_children
from tests.support import bugs, simulated, stream_order
from tests.support.races import races
from tests.support.scenarios import SCENARIOS, Scenario, assert_matches, images, run, tokens
from tests.support.wrapper_cases import check_random_case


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
    faults = bugs.inputs_stay_on(devices[0]), bugs.devices_seem_to_share_memory(), bugs.replicas_stay_on_device_0()
    for fault in faults:
        with fault, pytest.raises(RuntimeError, match="same device"):
            run("balanced", SCENARIOS["uneven"], devices)
    with bugs.collectives_move_nothing(), pytest.raises(RuntimeError, match="same device"):
        run("balanced_gather", SCENARIOS["uneven"], devices)
    return len(faults) + 1


def streams_are_ordered(rank, fail):
    a, b = simulated.install(2)
    stream_order.install()
    names = "even", "device 1 idle", "accumulation", "batchnorm, device 0 idle"
    for name, (devices, state_split) in product(names, [([a, a, a], None), ([a, b, b], None), ([a, b, b], (1, 1, 1))]):
        assert not races(SCENARIOS[name], devices, state_split), (name, devices, stream_order.races)
    assert not races(images(optimizer=partial(LBFGS, lr=0.1, max_iter=1)), [a, b], None), stream_order.races
    with bugs.no_write_audits():
        assert not races(Scenario(tokens), [a, a, b]), stream_order.races
        for wait in bugs.STEP_WAITS:
            with bugs.without(wait):
                assert races(Scenario(tokens), [a, a, b]), wait
    return len(bugs.STEP_WAITS)


def links_work_side_by_side(rank, fail):
    """The sum and the broadcast are 12 copies each, in 3 rounds."""
    devices = simulated.install(4)
    stream_order.install()
    step = BalancedStep(nn.Linear(64, 64, bias=False), lambda m, x: (m(x).sum(), len(x)), SGD, devices)
    step(torch.ones(8, 64))
    before = stream_order.copies_in_a_row()
    step(torch.ones(8, 64))
    return stream_order.copies_in_a_row() - before


@pytest.mark.parametrize(
    ("check", "count"),
    [
        (strategies_are_exact, 14),
        (wrapper_is_exact, 20),
        (planted_faults_are_caught, 4),
        (streams_are_ordered, 5),
        (links_work_side_by_side, 6),
    ],
)
def test_on_distinct_devices(check, count):
    assert run_in_children(check, 1) == count
