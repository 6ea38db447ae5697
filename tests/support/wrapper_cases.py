"""Random calls of the wrapper, each compared with the bare module, and calls on simulated streams."""

import copy
import random
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import torch
from torch import nn

from balanced import BalancedDataParallel
from balanced.core.devices import DeviceStream
from balanced.data_parallel import scatter_gather
from tests.support import bugs, simulated, stream_order
from tests.support.scenarios import assert_same_state

Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Box:
    item: object
    nothing: None = None


# Each way to nest a value, and to get it back.
NESTS = [
    (lambda v: (v, "text"), lambda c: c[0]),
    (lambda v: [None, v], lambda c: c[1]),
    (lambda v: {"key": v, "number": 3}, lambda c: c["key"]),
    (lambda v: OrderedDict(key=v), lambda c: c["key"]),
    (lambda v: Pair(1.5, v), lambda c: c.b),
    (Box, lambda c: c.item),
]


def nest(value, path):
    for i in path:
        value = NESTS[i][0](value)
    return value


def unnest(value, path):
    for i in reversed(path):
        assert type(value) is type(NESTS[i][0](None))
        value = NESTS[i][1](value)
    return value


class Net(nn.Module):
    def __init__(self, dim, path, batchnorm):
        super().__init__()
        self.dim, self.path = dim, path
        self.first, self.last, self.unused = nn.Linear(4, 5), nn.Linear(5, 2), nn.Linear(1, 1)
        self.norm = nn.BatchNorm1d(5) if batchnorm else nn.Identity()

    def forward(self, batch, scale):
        x = unnest(batch, self.path).movedim(self.dim, 0)  # [rows, 3, 4]
        x = self.norm(self.first(x).tanh().transpose(1, 2)).transpose(1, 2)
        return nest((self.last(x.tanh()) * scale).movedim(0, self.dim), self.path)


def check_random_case(seed, make_devices):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    devices = make_devices(draw.randint(1, 5))
    rows, dim, cap = draw.randint(1, 13), draw.choice([0, 1, 2, -2]), draw.choice([None, 0, 1, 2, 5])
    path = draw.choices(range(len(NESTS)), k=draw.randint(0, 3))
    bare = Net(dim, path, batchnorm=draw.random() < 0.5).double()
    net = BalancedDataParallel(cap, copy.deepcopy(bare), devices, dim=dim).to(devices[0])
    values = torch.randn(rows, 3, 4, dtype=torch.float64).movedim(0, dim)
    results = []
    for model, inner in (bare, bare), (net, net.module):
        x = values.clone().requires_grad_()
        scale = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
        y = unnest(model(batch=nest(x, path), scale=scale) if seed % 2 else model(nest(x, path), scale), path)
        y.sin().sum().backward()
        assert inner.unused.weight.grad is None
        grads = {name: weight.grad for name, weight in inner.named_parameters() if weight.grad is not None}
        results.append({"y": y.detach(), "x": x.grad, "scale": scale.grad, **grads, **dict(inner.named_buffers())})
    assert results[1]["y"].shape == results[0]["y"].shape
    assert results[1]["y"].device == torch.device(devices[0])
    assert_same_state(results[1], results[0])
    return True


class Double(nn.Module):
    """Simulated backward passes stay on the caller's stream, so this stands for autograd's own sums there."""

    def forward(self, x):
        return x * 2


def _races(devices):
    module = nn.Sequential(nn.BatchNorm1d(4), Double(), nn.BatchNorm1d(4))
    net = BalancedDataParallel(None, module, devices).to(devices[0])
    x = torch.randn(9, 4).to(devices[0])
    stream_order.races.clear()
    for _ in range(2):
        net(x).sin().sum().backward()
        with torch.no_grad():
            net(x)
    return stream_order.races


def batchnorm_orders_its_streams(rank, fail):
    a, b = simulated.install(2)
    stream_order.install()
    scatter_gather.caller_stream = lambda i, device: DeviceStream(i, device, stream_order.current_stream(device))
    scatter_gather.make_streams = lambda devices, **_: [
        DeviceStream(i, d, stream_order.Stream(d)) for i, d in enumerate(devices)
    ]
    for devices in [a, a, a], [a, b, b], [a, a, b]:
        assert not _races(devices), (devices, stream_order.races)
    for wait in bugs.WRAPPER_WAITS:
        with bugs.without(wait):
            assert _races([a, a, a]), wait
    return len(bugs.WRAPPER_WAITS)
