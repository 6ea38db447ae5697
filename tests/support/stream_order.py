"""CUDA's streams on simulated devices, with a check that no two touch the same memory without an order between them.

A GPU shows such a race only by chance. Like `simulated`, this is for a child process.
"""

import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves

from balanced.core.devices import DeviceStream
from balanced.engine import engine
from balanced.utils import torch_internals
from tests.support import simulated

races = set()
_COPIES = "the longest chain of large copies between devices"
_defaults, _thread = {}, threading.local()


class Stream:
    def __init__(self, device, priority=0):
        self.device = device
        self.done = Counter()  # how many ops of each stream are sure to have run before this one's next
        self.freed = []

    def record_event(self, event=None):
        return self.done.copy()

    def wait_event(self, event):
        self.done |= event

    def wait_stream(self, other):
        self.wait_event(other.record_event())


def current_stream(device):
    return vars(_thread).get(device) or _defaults.setdefault(device, Stream(device))


def switch_stream(cuda_stream):
    before, vars(_thread)[cuda_stream.device] = current_stream(cuda_stream.device), cuda_stream
    return lambda: vars(_thread).update({cuda_stream.device: before})


@dataclass
class _Block:
    uses: dict = field(default_factory=dict)  # (stream, first element, end, writes) -> (its count of ops, op)

    def check(self, cuda_stream, what, start=0, end=float("inf"), writes=True):
        for (other, low, high, wrote), (count, op) in self.uses.items():
            if (writes or wrote) and low < end and start < high and count > cuda_stream.done[other]:
                races.add(f"{what} may overtake {op}")


def _use(tensor, cuda_stream, func, writes):
    storage = tensor.untyped_storage().host
    if not hasattr(storage, "block"):
        storage.block = _Block()
        owner = current_stream(tensor.device)
        weakref.finalize(storage, lambda block: owner.freed.append(block), storage.block)
        while owner.freed:  # the allocator hands a block out again on its own stream, and waits for nobody
            owner.freed.pop().check(owner, "the reuse of freed memory")
    start = tensor.storage_offset()
    end = start + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    storage.block.check(cuda_stream, func, start, end, writes)
    storage.block.uses[cuda_stream, start, end, writes] = cuda_stream.done[cuda_stream], func


def _placed(value):
    return [t for t in tree_leaves(value) if isinstance(t, simulated.Placed) and t.numel()]


def _observe(func, args, kwargs, result):
    if func.is_view:
        return
    changed = [arg for arg, form in zip(args, func._schema.arguments, strict=False) if form.is_write]
    writes = _placed([changed, result])
    reads = [] if "_like" in func.__name__ else _placed([args, kwargs])
    # A copy between devices is ordered against the current stream of both.
    cuda_streams = [current_stream(device) for device in {t.device for t in reads + writes}]
    for cuda_stream in cuda_streams:
        cuda_streams[0].wait_stream(cuda_stream)
    for cuda_stream in cuda_streams[:1]:
        cuda_stream.done[cuda_stream] += 1
        cuda_stream.done[_COPIES] += len(cuda_streams) > 1 and writes[0].numel() >= 1024
        for tensors, writing in (reads, False), (writes, True):
            for tensor in tensors:
                _use(tensor, cuda_stream, func, writing)
    for cuda_stream in cuda_streams:
        cuda_stream.wait_stream(cuda_streams[0])


def copies_in_a_row():
    return max(cuda_stream.done[_COPIES] for cuda_stream in _defaults.values())


def install():
    """`balanced` then gives each device a stream, as it does on GPUs."""
    simulated.callbacks.append(_observe)
    torch.cuda.current_stream, torch_internals.switch_stream = current_stream, switch_stream
    torch_internals.set_stream = switch_stream
    torch_internals.is_current = lambda cuda_stream: cuda_stream is current_stream(cuda_stream.device)
    torch.cuda.Stream, torch.cuda.Event = Stream, lambda **_: None
    engine.make_streams = lambda devices, **_: [DeviceStream(i, d, Stream(d)) for i, d in enumerate(devices)]
