"""Gradients that leave for their owners before the backward pass has ended."""

from itertools import product

import pytest
import torch
from torch import nn

from balanced import BalancedStep
from balanced.comm.buckets import BucketSender
from balanced.core.devices import CPU, DeviceStream
from balanced.launch.spawn import run_in_children
from balanced.optim.partition import assign, make_layer_groups
from balanced.utils import torch_internals
from benchmarks import links
from tests.support import bugs, simulated, spies, stream_order
from tests.support.races import races
from tests.support.scenarios import Scenario, assert_matches, images, in_layer_groups, run, tokens

MIB = 2**20


def test_layer_groups_are_few_even_and_in_order():
    assert make_layer_groups([MIB] * 20, 4) == [0] * 20
    assert make_layer_groups([40 * MIB] * 12, 4) == [0] * 4 + [1] * 4 + [2] * 4
    assert make_layer_groups([0, 0], 2) == [0, 0]
    assert make_layer_groups([200 * MIB, 0, 200 * MIB, 0], 4) == [0, 1, 2, 2]


def test_every_device_owns_a_part_of_every_layer_group():
    parts = assign([80] * 4, [True] * 4, [1, 1], [0, 0, 1, 1])
    assert [(part.tensor, part.owner) for part in parts] == [(0, 0), (1, 1), (2, 0), (3, 1)]


def test_a_large_tensor_travels_in_buckets_within_the_limit():
    streams, content, place = [DeviceStream(i, CPU) for i in range(2)], torch.randn(50, 50), torch.zeros(50, 50)
    with links.packed():
        sender = BucketSender(streams, weights=8000)
        buckets = list(sender.buckets(*streams, [content], [place]))
        sender.delivery(torch_internals.add_all, buckets, by_source=False).run({})
    assert torch.equal(place, content) and len(buckets) == 3
    assert all(2 * sum(part.nbytes for part in bucket.contents) <= sender.staging for bucket in buckets)


def sent_early(rank, fail):
    """Whether each copy of a step (two layer groups, then the weights, each both ways) waits for neither pass's end."""
    devices, early = simulated.install(2), []
    stream_order.install()

    def note_the_start(packed, send):
        sender = stream_order.current_stream(packed.device)
        early.append(all(sender.done[stream.cuda] < ends[stream.device] for stream in spies.streams_of(step)))
        send()

    def note_the_end(grad):
        cuda_stream = stream_order.current_stream(grad.device)
        ends[grad.device] = cuda_stream.done[cuda_stream]

    def loss_fn(model, x):
        x.requires_grad_().register_hook(note_the_end)
        return model(x).sum(), len(x)

    model, ends = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5))), {}
    with in_layer_groups(), spies.around_bucket_copies(note_the_start):
        step = BalancedStep(model, loss_fn, torch.optim.SGD, devices)
        for _ in range(2):
            early.clear()
            step(torch.ones(4, 8))
    return early


def nothing_races(rank, fail):
    a, b = simulated.install(2)
    stream_order.install()
    plain = Scenario(tokens)
    jobs = [
        plain,
        Scenario(tokens, gpu0_bsz=2, accumulate=3),
        Scenario(tokens, split=(9, 0, 3)),
        images(),
        Scenario(tokens, optimizer=torch.optim.Adafactor),
    ]
    with in_layer_groups():
        for job, devices in product(jobs, ([a, a, b], [a, b, b])):
            assert not races(job, devices), stream_order.races
        assert_matches(run("balanced", plain, [a, b, b]), plain)
        with bugs.buckets_ignore_ready_events():
            assert races(plain, [a, b, b])
    return len(jobs)


@pytest.mark.parametrize(("check", "result"), [(sent_early, [True] * 2 + [False] * 4), (nothing_races, 5)])
def test_on_simulated_streams(check, result):
    assert run_in_children(check, 1) == result
