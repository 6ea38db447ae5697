"""Bands of the weights, whose gradients may leave for other GPUs while the backward pass is still at earlier layers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from balanced.comm.buckets import Marks
from balanced.core.devices import Lane
from balanced.utils import torch_internals


@contextmanager
def marking(weights: Sequence[Tensor], bands: Sequence[int], lane: Lane) -> Iterator[Marks]:
    """Around a backward pass. The last band to end gets no mark, nor does one with a weight that is not reached."""
    marks: Marks = {}
    if (stream := lane.stream) is None or not any(bands):
        yield marks
        return
    band_of = {weight: band for weight, band in zip(weights, bands, strict=True) if weight.requires_grad}
    members: defaultdict[int, list[Tensor]] = defaultdict(list)
    for weight, band in band_of.items():
        members[band].append(weight)
    awaited, ended = {band: set(own) for band, own in members.items()}, set[int]()

    def reached(weight: Tensor) -> None:
        band = band_of[weight]
        # One weight later, autograd has let go of a band's gradients, unless one is a view that it has yet to read.
        for done in ended - {band}:
            if all(torch_internals.alone_in_memory(each.grad) for each in members[done]):
                marks[done] = stream.record_event(torch.cuda.Event(external=True))  # so that a replay records it too
        ended.clear()
        if band in marks:  # reentrant checkpointing reaches a weight once for each use
            marks[~band] = marks.pop(band)  # kept, as a graph may record it
        if torch_internals.is_current(
            stream
        ):  # an older autograd graph that is still alive ties a weight to its own stream
            awaited[band].discard(weight)
        if not awaited[band] and ~band not in marks:
            ended.add(band)

    with ExitStack() as hooks:
        for weight in band_of:
            hooks.enter_context(weight.register_post_accumulate_grad_hook(reached))
        yield marks
