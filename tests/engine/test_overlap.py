"""Gradients that leave for their owners before the backward pass has ended."""

from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from balanced import BalancedStep
from balanced.comm import buckets as post
from balanced.core.devices import CPU, DeviceStream
from balanced.engine.overlap import recording_ready_events
from balanced.launch.spawn import run_in_children
from balanced.optim.partition import assign, make_layer_groups
from balanced.utils import torch_internals
from benchmarks import links
from tests.strategies.test_placement import races
from tests.support import simulated, stream_order
from tests.support.scenarios import Scenario, assert_matches, images, in_layer_groups, run, tokens

MIB = 2**20


def test_bands_are_few_even_and_in_order():
    assert make_layer_groups([MIB] * 20, 4) == [0] * 20
    assert make_layer_groups([20 * MIB] * 12, 4) == [0] * 4 + [1] * 4 + [2] * 4
    assert make_layer_groups([0, 0], 2) == [0, 0]
    assert make_layer_groups([200 * MIB, 0, 200 * MIB, 0], 4) == [0, 1, 2, 2]


def test_every_device_owns_a_part_of_every_band():
    parts = assign([80] * 4, [True] * 4, [1, 1], [0, 0, 1, 1])
    assert [(part.tensor, part.owner) for part in parts] == [(0, 0), (1, 1), (2, 0), (3, 1)]


def test_a_large_tensor_travels_in_parcels_within_the_limit():
    streams, content, place = [DeviceStream(i, CPU) for i in range(2)], torch.randn(50, 50), torch.zeros(50, 50)
    with links.packed():
        office = post.BucketSender(streams, weights=8000)
        buckets = list(office.buckets(*streams, [content], [place]))
        office.deliver(torch_internals.add_all, buckets, {}, by_source=False)
    assert torch.equal(place, content) and len(buckets) == 3
    assert all(2 * sum(part.nbytes for part in bucket.contents) <= office.staging for bucket in buckets)


def sent_early(rank, fail):
    """Whether each copy of a step (two bands, then the weights, each both ways) waits for neither pass's end."""
    devices, early = simulated.install(2), []
    stream_order.install()

    def carry(packed, arrived, real=post.carry):
        sender = stream_order.current_stream(packed.device)
        early.append(all(sender.done[stream.cuda] < ends[stream.device] for stream in step._engine.streams))
        real(packed, arrived)

    def note_the_end(grad):
        cuda_stream = stream_order.current_stream(grad.device)
        ends[grad.device] = cuda_stream.done[cuda_stream]

    def loss_fn(model, x):
        x.requires_grad_().register_hook(note_the_end)
        return model(x).sum(), len(x)

    model, ends = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5))), {}
    with in_layer_groups(), mock.patch.object(post, "carry", carry):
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
        with mock.patch.object(post, "_wait", lambda a, b, mark=None, wait=post._wait: mark or wait(a, b)):
            assert races(plain, [a, b, b])
    return len(jobs)


@pytest.mark.parametrize(("check", "result"), [(sent_early, [True] * 2 + [False] * 4), (nothing_races, 5)])
def test_on_simulated_streams(check, result):
    assert run_in_children(check, 1) == result


class Shifted(nn.Module):
    """With one row, the shift's gradient is a view of one that the backward pass reads much later."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.last = nn.ParameterList([torch.zeros(4)])

    def forward(self, x):
        return self.first(x).tanh() + self.second(x).tanh() + self.last[0].view(1, 4)


class Twice(nn.Module):
    """Its last layer is reached first and last."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        again = partial(checkpoint, self.last, use_reentrant=True)
        return again(self.second(self.first(again(x.requires_grad_()))))


def marks_of(model, rows, on_the_stream=True):
    weights = list(model.parameters())
    loss = model(torch.ones(rows, 4)).square().sum()
    with (
        mock.patch("torch.cuda.Event"),
        mock.patch.object(torch_internals, "is_current", lambda _: on_the_stream),
        recording_ready_events(weights, [0] * 4 + [1] * (len(weights) - 4), DeviceStream(0, CPU, mock.Mock())) as marks,
    ):
        loss.backward()
    assert not any(map(torch_internals.has_gradient_hooks, weights))
    return marks


def test_a_gradient_that_the_pass_still_reads_gets_no_mark():
    assert list(marks_of(Shifted(), 2)) == [1] and not marks_of(Shifted(), 1)


def test_a_gradient_that_another_stream_adds_up_gets_no_mark():
    assert not marks_of(Shifted(), 2, on_the_stream=False)


def test_a_mark_that_came_too_soon_is_withdrawn_but_kept():
    assert set(marks_of(Twice(), 2)) == {~1, 0}
