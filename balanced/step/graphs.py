"""Replaying one replica's forward and backward pass as a CUDA graph.

A shape runs eagerly the first time, is captured the second, and is checked against an eager pass the
third, on data that the capture has not seen.
"""

import gc
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from balanced import private, tree
from balanced.errors import GraphError
from balanced.recovery import Backup
from balanced.replicas.batchnorm import Noted
from balanced.replicas.dice import Dice
from balanced.step.replica import Outcome, Replica
from balanced.sums import Sums

_MOST_GRAPHS = 8
_MOST_SHAPES = 1024
_WAY_OUT = "Train without graphs (parallel.graphs=false, or graphs=False)"


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outcome: Outcome
    writes: bool
    checked: bool = False

    def replay(self, shard: Any) -> Outcome:
        for static, tensor in zip(self.inputs, tree.tensors(shard), strict=True):
            static.copy_(tensor, non_blocking=True)
        self.graph.replay()
        return _copied(self.outcome)


def _copied(outcome: Outcome) -> Outcome:
    sums, noted = outcome
    return Sums(sums.names, sums.values.clone()), noted if noted.moments is None else Noted(
        noted.calls, noted.moments.clone()
    )


@contextmanager
def _no_collection() -> Iterator[None]:
    """torch aborts if a memory pool is freed while another is in use, and the collector could free an old step's."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _signature(shard: Any) -> Hashable:
    """Plain values are baked into a graph, so they belong to its key."""
    return tuple((x.shape, x.dtype) if isinstance(x, Tensor) else repr(x) for x in tree.leaves(shard))


class Graphs:
    """Call its methods in the replica's scope, always from the same thread."""

    def __init__(self, replica: Replica, tolerance: float) -> None:
        self._replica, self._tolerance = replica, tolerance
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        # Eager passes borrow the graphs' memory, or an odd batch or an evaluation would need as much again.
        with replica.lane.scope():
            self._pool = torch.cuda.MemPool()
        self._held: set[int] = set()
        self._borrowed = False
        self.may_have_grown = False  # whoever asks resets it

    def __len__(self) -> int:
        return len(self._graphs)

    def close(self) -> None:
        """Graphs must go before their pool."""
        torch.cuda.synchronize(self._replica.lane.device)
        self._graphs.clear()
        self._replica.drop_grads()

    def eagerly(self, run: Callable[[Any], Outcome], shard: Any) -> Outcome:
        lane = self._replica.lane
        loaded = tree.map_tensors(lane.load, shard)
        self._borrowed = self.may_have_grown = True
        with _no_collection(), torch.cuda.use_mem_pool(self._pool, lane.device):
            outcome = run(loaded)
        return _copied(outcome)

    def train(self, shard: Any, shares: Sequence[int], dice: Dice, modes: Hashable, first: bool) -> Outcome:
        """Add `shard`'s gradient to the replica's or, in a step's `first` pass, put it in their place."""

        def run(loaded: Any) -> Outcome:
            return self._replica.train(loaded, None, shares, cache_casts=False)

        self._drop_if_overlapped()
        key = modes, _signature(shard), first
        graph = self._graphs.get(key)
        if graph is None and key in self._seen and len(self._graphs) < _MOST_GRAPHS and (first or self._graphs):
            graph = self._graphs[key] = self._capture(run, shard, writes=not self._graphs)
        elif graph is not None and not graph.checked:
            return self._check(graph, run, shard, dice, first)
        elif len(self._seen) < _MOST_SHAPES:
            self._seen.add(key)
        if first and not self._graphs:
            self._replica.drop_grads()
        elif first and not (graph and graph.writes):
            private.zero_all(self._grads())
        return graph.replay(shard) if graph else self.eagerly(run, shard)

    def _grads(self) -> list[Tensor]:
        return [grad for grad in self._replica.grads if grad is not None]

    def _live_blocks(self) -> set[int]:
        segments = self._pool.snapshot()
        return {b["address"] for s in segments for b in s["blocks"] if b["state"] == "active_allocated"}

    def _drop_if_overlapped(self) -> None:
        """A replay would overwrite whatever an eager pass left alive in the pool, such as a new cache."""
        if self._borrowed and self._graphs and not self._live_blocks() <= self._held:
            torch.cuda.synchronize(self._replica.lane.device)
            self._graphs.clear()
        self._borrowed = False

    def _capture(self, run: Callable[[Any], Outcome], shard: Any, writes: bool) -> _Graph:
        """The first graph `writes` the gradients, which saves zeroing and adding. All later passes add to those."""
        if writes:
            self._replica.drop_grads()
        static = tree.map_tensors(self._replica.lane.load, shard)
        graph, addresses = torch.cuda.CUDAGraph(), self._replica.addresses()
        torch.cuda.synchronize(self._replica.lane.device)
        try:
            with _no_collection(), private.capturing(graph, self._pool, self._replica.lane.device):
                outcome = run(static)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = str(error.__context__ or error).splitlines()[0]
            raise GraphError(
                f"The model cannot be captured as a CUDA graph ({cause}). {_WAY_OUT}, "
                "or remove what makes the host wait, such as .item() or branching on a tensor."
            ) from error
        if addresses != self._replica.addresses():
            raise GraphError(
                f"The forward pass moves weights, as flatten_parameters() does: remove that. Or: {_WAY_OUT}."
            )
        self._held, self.may_have_grown = self._live_blocks(), True
        return _Graph(graph, tree.tensors(static), outcome, writes)

    def _check(self, graph: _Graph, run: Callable[[Any], Outcome], shard: Any, dice: Dice, first: bool) -> Outcome:
        """Run both ways from the same state, and keep the eager result."""
        grads = self._grads()
        earlier = [] if first else [grad.cpu() for grad in grads]
        buffers, random_state = Backup(self._replica.modules), dice.state()
        buffers.save()

        def fingerprint(attempt: Callable[[], Outcome]) -> tuple[Outcome, Tensor]:
            buffers.restore()
            dice.restore(random_state)
            private.zero_all(grads)
            outcome = attempt()
            return outcome, torch.cat([outcome[0].values[:2], torch.stack(private.norms(grads))]).cpu()

        _, replayed = fingerprint(lambda: graph.replay(shard))
        outcome, eager = fingerprint(lambda: self.eagerly(run, shard))
        for grad, before in zip(grads, earlier, strict=False):
            grad.add_(before.to(grad.device))
        if eager.isfinite().all():  # else fp16 overflowed, and the check waits for the next batch
            slack = self._tolerance * (eager.abs() + eager[2:].max())
            same_weights = len(grads) == len(self._grads())
            if not (same_weights and ((replayed - eager).abs() <= slack).all()):
                raise GraphError(
                    f"A CUDA graph's replay differs from the eager step (loss {replayed[0]:.6g} against "
                    f"{eager[0]:.6g}). A replay skips Python, so the model or the loss probably branches "
                    f"or counts there. {_WAY_OUT}."
                )
            graph.checked = True
        return outcome
