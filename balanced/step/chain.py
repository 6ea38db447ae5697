"""A pass as a chain of CUDA graphs, cut wherever the replicas meet. A pass with no meeting is one graph.

The meetings stay outside the graphs, so that they can cross between GPUs.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from balanced import private
from balanced.devices import Lane, fork, join
from balanced.replicas.whole_batch import Exchange, Reduce
from balanced.transfer import fetch

T = TypeVar("T")


@dataclass
class Meeting:
    """One graph leaves its `offer`, and the next reads the `result`."""

    key: Hashable
    offer: Tensor
    reduce: Reduce
    result: Tensor


class Chain:
    def __init__(self) -> None:
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.meetings: list[Meeting] = []

    @property
    def keys(self) -> tuple[Hashable, ...]:
        return tuple(meeting.key for meeting in self.meetings)

    def capture(self, run: Callable[[Exchange], T], pool: Any, device: torch.device) -> T:
        """Nothing is computed meanwhile, so a replica needs no other for it."""

        def begin() -> None:
            self.graphs.append(torch.cuda.CUDAGraph())
            stack.enter_context(private.capturing(self.graphs[-1], pool, device))

        def cut(key: Hashable, offer: Tensor, reduce: Reduce) -> Tensor:
            stack.close()
            result = torch.empty_like(offer)  # outside the pool, where no replay overwrites it
            self.meetings.append(Meeting(key, offer.detach(), reduce, result))
            begin()
            return result.detach()

        with ExitStack() as stack:
            begin()
            return run(cut)

    def replay(self, exchange: Exchange | None) -> None:
        """Without `exchange`, each meeting keeps the result that it has."""
        for graph, meeting in zip(self.graphs, self.meetings, strict=False):
            graph.replay()
            if exchange:
                meeting.result.copy_(exchange(meeting.key, meeting.offer, meeting.reduce))
        self.graphs[-1].replay()


def replay_together(chains: Mapping[Lane, Chain], start: Callable[[Lane], None]) -> None:
    """Chains with the same keys, from one thread and with no wait on the host. `start` readies a lane's inputs."""
    lanes, keys = list(chains), next(iter(chains.values())).keys
    for position in range(len(keys) + 1):
        for lane, chain in chains.items():
            with lane.scope():
                if position == 0:
                    start(lane)
                chain.graphs[position].replay()
        if position < len(keys):
            _meet(lanes, [chain.meetings[position] for chain in chains.values()])


def _meet(lanes: Sequence[Lane], meetings: Sequence[Meeting]) -> None:
    hub, near = lanes[0], []
    with hub.scope():
        join(lanes)
        offers = [fetch(meeting.offer, lane, hub) for lane, meeting in zip(lanes, meetings, strict=True)]
        result = meetings[0].reduce(torch.stack(offers))
        for lane, meeting in zip(lanes, meetings, strict=True):
            if lane.device == hub.device:
                near.append(meeting.result)
            else:
                with lane.scope():
                    meeting.result.copy_(result, non_blocking=True)
        private.copy_all(near, [result] * len(near))
        fork(lanes)
