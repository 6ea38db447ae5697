"""The CUDA events that say, during the backward pass, that a group of layers has its gradients."""

from functools import partial
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from balanced.core.devices import CPU, DeviceStream
from balanced.engine.overlap import recording_ready_events
from balanced.utils import torch_internals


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


def ready_events(model, rows, on_the_stream=True):
    weights = list(model.parameters())
    loss = model(torch.ones(rows, 4)).square().sum()
    with (
        mock.patch("torch.cuda.Event"),
        mock.patch.object(torch_internals, "is_current", lambda _: on_the_stream),
        recording_ready_events(
            weights, [0] * 4 + [1] * (len(weights) - 4), DeviceStream(0, CPU, mock.Mock())
        ) as events,
    ):
        loss.backward()
    assert not any(map(torch_internals.has_gradient_hooks, weights))
    return events


def test_a_gradient_that_the_pass_still_reads_gets_no_ready_event():
    assert list(ready_events(Shifted(), 2)) == [1] and not ready_events(Shifted(), 1)


def test_a_gradient_that_another_stream_adds_up_gets_no_ready_event():
    assert not ready_events(Shifted(), 2, on_the_stream=False)


def test_a_ready_event_that_came_too_soon_is_withdrawn_but_kept():
    assert set(ready_events(Twice(), 2)) == {~1, 0}
