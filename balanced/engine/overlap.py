"""Overlap of communication and backward: a layer group's gradients may be sent while earlier layers still run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from balanced.comm.buckets import ReadyEvents
from balanced.core.devices import DeviceStream
from balanced.utils import torch_internals


@contextmanager
def recording_ready_events(
    weights: Sequence[Tensor], layer_groups: Sequence[int], stream: DeviceStream
) -> Iterator[ReadyEvents]:
    """Around a backward pass: record a CUDA event for each layer group once its gradients are final.

    The last group to end gets none, nor does one with a weight that is not reached.
    """
    events: ReadyEvents = {}
    if (cuda_stream := stream.cuda) is None or not any(layer_groups):
        yield events
        return
    group_of = {weight: group for weight, group in zip(weights, layer_groups, strict=True) if weight.requires_grad}
    members: defaultdict[int, list[Tensor]] = defaultdict(list)
    for weight, group in group_of.items():
        members[group].append(weight)
    awaited, ended = {group: set(own) for group, own in members.items()}, set[int]()

    def reached(weight: Tensor) -> None:
        group = group_of[weight]
        # One weight later, autograd has let go of a group's gradients, unless one is a view that it has yet to read.
        for done in ended - {group}:
            if all(torch_internals.alone_in_memory(each.grad) for each in members[done]):
                events[done] = cuda_stream.record_event(torch.cuda.Event(external=True))  # so a replay records it too
        ended.clear()
        if group in events:  # reentrant checkpointing reaches a weight once for each use
            events[~group] = events.pop(group)  # kept, as a graph may record it
        if torch_internals.is_current(cuda_stream):  # an older, live autograd graph ties a weight to its own stream
            awaited[group].discard(weight)
        if not awaited[group] and ~group not in events:
            ended.add(group)

    with ExitStack() as hooks:
        for weight in group_of:
            hooks.enter_context(weight.register_post_accumulate_grad_hook(reached))
        yield events
