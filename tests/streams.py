"""CUDA's streams on simulated devices, with a check that no two touch the same memory without an order between them.

A GPU shows such a race only by chance. Like `simulated`, this is for a child process.
"""

import threading
import weakref
from collections import Counter
from dataclasses import dataclass, field

import simulated
import torch
from torch.utils._pytree import tree_leaves

from balanced.core.devices import Lane
from balanced.engine import engine
from balanced.utils import torch_internals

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


def switch_stream(stream):
    before, vars(_thread)[stream.device] = current_stream(stream.device), stream
    return lambda: vars(_thread).update({stream.device: before})


@dataclass
class _Block:
    uses: dict = field(default_factory=dict)  # (stream, first element, end, writes) -> (its count of ops, op)

    def check(self, stream, what, start=0, end=float("inf"), writes=True):
        for (other, low, high, wrote), (count, op) in self.uses.items():
            if (writes or wrote) and low < end and start < high and count > stream.done[other]:
                races.add(f"{what} may overtake {op}")


def _use(tensor, stream, func, writes):
    storage = tensor.untyped_storage().host
    if not hasattr(storage, "block"):
        storage.block = _Block()
        owner = current_stream(tensor.device)
        weakref.finalize(storage, lambda block: owner.freed.append(block), storage.block)
        while owner.freed:  # the allocator hands a block out again on its own stream, and waits for nobody
            owner.freed.pop().check(owner, "the reuse of freed memory")
    start = tensor.storage_offset()
    end = start + 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    storage.block.check(stream, func, start, end, writes)
    storage.block.uses[stream, start, end, writes] = stream.done[stream], func


def _placed(value):
    return [t for t in tree_leaves(value) if isinstance(t, simulated.Placed) and t.numel()]


def _observe(func, args, kwargs, result):
    if func.is_view:
        return
    changed = [arg for arg, form in zip(args, func._schema.arguments, strict=False) if form.is_write]
    writes = _placed([changed, result])
    reads = [] if "_like" in func.__name__ else _placed([args, kwargs])
    # A copy between devices is ordered against the current stream of both.
    streams = [current_stream(device) for device in {t.device for t in reads + writes}]
    for stream in streams:
        streams[0].wait_stream(stream)
    for stream in streams[:1]:
        stream.done[stream] += 1
        stream.done[_COPIES] += len(streams) > 1 and writes[0].numel() >= 1024
        for tensors, writing in (reads, False), (writes, True):
            for tensor in tensors:
                _use(tensor, stream, func, writing)
    for stream in streams:
        stream.wait_stream(streams[0])


def copies_in_a_row():
    return max(stream.done[_COPIES] for stream in _defaults.values())


def install():
    """`balanced` then gives each lane a stream, as it does on GPUs."""
    simulated.observers.append(_observe)
    torch.cuda.current_stream, torch_internals.switch_stream = current_stream, switch_stream
    torch_internals.is_current = lambda stream: stream is current_stream(stream.device)
    torch.cuda.Stream, torch.cuda.Event = Stream, lambda **_: None
    engine.make_lanes = lambda devices, **_: [Lane(i, d, Stream(d)) for i, d in enumerate(devices)]
