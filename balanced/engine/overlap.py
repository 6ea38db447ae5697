"""Bands of the weights, whose gradients may leave for other GPUs while the backward pass is still at earlier layers."""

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
    """Around a backward pass. The last band to end gets no mark, nor does one with a weight that is not reached."""
    marks: ReadyEvents = {}
    if (cuda_stream := stream.cuda) is None or not any(layer_groups):
        yield marks
        return
    layer_group_of = {
        weight: layer_group for weight, layer_group in zip(weights, layer_groups, strict=True) if weight.requires_grad
    }
    members: defaultdict[int, list[Tensor]] = defaultdict(list)
    for weight, layer_group in layer_group_of.items():
        members[layer_group].append(weight)
    awaited, ended = {layer_group: set(own) for layer_group, own in members.items()}, set[int]()

    def reached(weight: Tensor) -> None:
        layer_group = layer_group_of[weight]
        # One weight later, autograd has let go of a band's gradients, unless one is a view that it has yet to read.
        for done in ended - {layer_group}:
            if all(torch_internals.alone_in_memory(each.grad) for each in members[done]):
                marks[done] = cuda_stream.record_event(
                    torch.cuda.Event(external=True)
                )  # so that a replay records it too
        ended.clear()
        if layer_group in marks:  # reentrant checkpointing reaches a weight once for each use
            marks[~layer_group] = marks.pop(layer_group)  # kept, as a graph may record it
        if torch_internals.is_current(
            cuda_stream
        ):  # an older autograd graph that is still alive ties a weight to its own stream
            awaited[layer_group].discard(weight)
        if not awaited[layer_group] and ~layer_group not in marks:
            ended.add(layer_group)

    with ExitStack() as hooks:
        for weight in layer_group_of:
            hooks.enter_context(weight.register_post_accumulate_grad_hook(reached))
        yield marks
