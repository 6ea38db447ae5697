"""Measuring what a model costs on one device, from passes of a few rows on a throwaway copy."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from balanced.core.batch import count_rows
from balanced.core.devices import CPU, DeviceStream, current_gpu, make_streams, synchronize
from balanced.core.metrics import LossFn, score
from balanced.data_parallel.scatter_gather import ScatterGather
from balanced.engine.cuda_graphs.cache import no_collection
from balanced.engine.replica import Replica
from balanced.memory.budget import available
from balanced.memory.chunked_loss.chunks import one_chunk
from balanced.memory.chunked_loss.heads import wide_heads
from balanced.memory.optimizer_cost import StateCost, measure_state
from balanced.memory.recompute import Recomputation
from balanced.memory.solver import Curve
from balanced.optim.update import MakeOptimizer, Update
from balanced.planning.loss_cost import LossCost, fit_growth
from balanced.planning.timeline import Line, Timeline, bias_scratch
from balanced.replication.replicate import clone_modules, evaluating
from balanced.replication.sync_batchnorm.functional import Normalise, sync_per_replica
from balanced.utils import pytree, torch_internals
from balanced.utils.errors import SplitError
from balanced.utils.heartbeat import heartbeat
from balanced.utils.seeding import untouched_randomness
from balanced.whole_batch.features import Features, GatheredLoss, without_the_loss
from balanced.whole_batch.loss import WholeBatchLoss

Sides = tuple[Line, Line]
_LONGEST_TIMED_S = 0.1
# Bytes that a pass allocates in the time that one op's launch takes. A rule of thumb, used only where timing
# must not be: to weigh a micro-batch against rows on identical cards.
_BYTES_PER_LAUNCH = {"cuda": 3e6, "cpu": 2e4}


@dataclass(frozen=True)
class Workload:
    """The model, loss, optimizer and batches that are to be profiled."""

    module: nn.Module
    loss_fn: LossFn
    make_optimizer: MakeOptimizer
    training: Callable[[int], Any] = lambda rows: None  # a batch of so many rows, of the longest inputs
    evaluation: Callable[[int], Any] | None = None  # None where the loss may work only in training mode
    batch: int = 0
    precision: str = "fp32"
    batchnorm: str = "sync"
    most_rows: int | None = None  # the most that `training` and `evaluation` can give
    recomputation: Recomputation | None = None  # one that is on everywhere


@dataclass(frozen=True)
class Costs:
    """What a workload takes on one device. Sizes are bytes, and curves are bytes beyond `weights`, by rows."""

    weights: int  # with buffers
    grads: int
    workspace: int  # cuBLAS keeps one for each thread and stream
    state: StateCost
    once: Curve  # a training pass that starts with no gradients
    repeated: Curve  # one that adds to them
    evaluation: Curve
    gathered: Sequence[Sides]  # at each moment of DataParallel's flow: the loss's side, and a replica's
    pass_rows: float  # a pass's fixed time in rows, estimated without a clock
    whole_batch: LossCost | None = None  # of a `WholeBatchLoss`, whose `forward` is then what the curves are of
    recomputed: bool = False
    bucketed: Curve | None = None  # a pass that starts with DDP's buckets alone, if that is not as `repeated`
    serving: int = 0  # with sharded weights: what a rank with no rows holds for the others' collectives


@contextmanager
def _untouched_weights(module: nn.Module, device: torch.device) -> Iterator[None]:
    """The profiler shares the weights that are on its device, and a forward pass may write to them, as in VQ-VAE."""
    kept = [(weight, weight.detach().to(CPU, copy=True)) for weight in module.parameters() if weight.device == device]
    try:
        yield
    finally:
        for weight, values in kept:
            weight.data.copy_(values)


@contextmanager
def profiling(module: nn.Module, device: torch.device) -> Iterator[None]:
    """The context for a `MemoryProfiler`: its passes leave no trace, and wait for no other rank."""
    with (
        current_gpu(device),
        torch_internals.lone_process_group(),
        untouched_randomness(device),
        _untouched_weights(module, device),
        torch.enable_grad(),
    ):
        yield


def _bytes(tensors: Sequence[Tensor | None]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor is not None)


def _through(small: int, large: int, rows: tuple[int, int]) -> Line:
    slope = max(large - small, 0) / max(rows[1] - rows[0], 1)
    return large - slope * rows[1], slope


def _features(task: WholeBatchLoss, stream: DeviceStream, model: nn.Module, shard: Any) -> Features:
    return Features.of(task.forward(model, shard), None, stream)


class MemoryProfiler:
    """Runs a copy of the model, with buffers and gradients of its own, and records the bytes at every op."""

    def __init__(self, workload: Workload, device: torch.device, allocator: bool, most: int = 4) -> None:
        self._work, self._device = workload, device
        self._gpu = device if allocator and device.type == "cuda" else None
        (self._stream,) = make_streams([device], own_streams=False)
        self._update = Update(workload.precision)
        module = workload.module
        weights, buffers = list(module.parameters()), list(module.buffers())
        new = [nn.Parameter(self._copy(weight), weight.requires_grad) for weight in weights]
        new += [buffer.to(device, copy=True) for buffer in buffers]  # type: ignore[misc]
        clones = clone_modules(list(module.modules()), [*weights, *buffers], new, weights[0].device, device)
        loss_fn = workload.loss_fn
        if isinstance(loss_fn, WholeBatchLoss):
            loss_fn = partial(without_the_loss, loss_fn.forward)
        if workload.recomputation:
            loss_fn = workload.recomputation.around(loss_fn)
        self._replica = Replica(self._stream, self._stream, clones[0], loss_fn, self._update, workload.batchnorm)
        self._weights = _bytes(new)
        # Without the allocator, a run's own meter is a dispatch mode too.
        self._summed = {weight.shape for weight in weights if weight.dim() > 1 and self._gpu}
        most = min(most, workload.most_rows or most)
        self._rows = -(-most // 2), most
        self._fresh = True  # whether the passes being measured start with no gradients
        self._sync: Normalise | None = None
        if workload.batchnorm == "sync":  # our SyncBatchNorm saves other tensors than torch's layer does
            self._sync = sync_per_replica(lambda key, tensor, reduce: reduce(tensor.unsqueeze(0)))

    def _copy(self, weight: Tensor) -> Tensor:
        return weight.detach().to(self._device)

    def _state(self) -> StateCost:
        optimizer = self._work.make_optimizer(list(self._replica.modules[0].parameters()))
        return measure_state(optimizer, [*self._replica.modules, *self._work.module.modules()], self._device)

    def _train(self, batch: Any) -> None:
        heartbeat.beat("planning")
        self._replica.train(pytree.map_tensors(self._stream.load, batch), self._sync, [2])

    def _evaluate(self, batch: Any) -> None:
        with evaluating(self._replica.modules):
            self._replica.evaluate(pytree.map_tensors(self._stream.load, batch), self._sync, [2])

    def _lines(self, run: Callable[[Any], None], batches: Callable[[int], Any], fresh: bool) -> dict[Any, Sides]:
        self._timelines, self._fresh = list[Timeline](), fresh
        for rows in self._rows:
            batch, timeline = batches(rows), Timeline([self._device] * 2, self._gpu, self._summed)
            if fresh:
                self._replica.drop_grads()
            for grad in self._replica.grads:
                if grad is not None:
                    timeline.adopt(grad, 0)
            self._timelines.append(timeline)
            # Garbage that is freed during an op would count as its scratch memory, times the rows.
            with timeline.counting(), no_collection():
                run(batch)
        small, large = (timeline.points for timeline in self._timelines)
        pairs = ((op, small[op], sizes) for op, sizes in large.items() if op in small)

        def line(few: tuple[int, int], many: tuple[int, int]) -> Line:
            return _through(sum(few), sum(many), self._rows)

        return {op: (line(few[0], many[0]), line(few[1], many[1])) for op, few, many in pairs}

    def _curve(self, run: Callable[[Any], None], batches: Callable[[int], Any], fresh: bool) -> Curve:
        """A chunked loss holds the logits of all rows or of one chunk, whichever are fewer, so both are measured."""
        with one_chunk(full=True) as chunks:
            curve = Curve.of(line for line, _ in self._lines(run, batches, fresh).values())
        if chunks.fill is None or not (most := int(self._rows[0] / chunks.fill + 1e-9)):  # the rows of one chunk
            return curve
        with one_chunk(full=False):
            few = Curve.of(line for line, _ in self._lines(run, batches, fresh).values())
        # One row more, and the chunks' gradients are summed in fp32. So from there on this line lifts `few` away.
        slope = curve(most + 1)
        return replace(curve, few=few | Curve(((-slope * most, slope),)))

    def _bucketed(self) -> Curve | None:
        """DDP's bucket holds a tied weight's gradient only once it is whole. None if there is no such weight."""
        replica, buckets = self._replica, self._replica.grads
        tied = {head.weight for head, tied in wide_heads(replica.modules[0]).items() if tied}
        if all(grad is None or weight not in tied for weight, grad in zip(replica.weights, buckets, strict=True)):
            return None

        def run(batch: Any) -> None:
            replica.grads = [None if w in tied else grad for w, grad in zip(replica.weights, buckets, strict=True)]
            self._train(batch)
            replica.grads = buckets

        return self._curve(run, self._work.training, fresh=False)

    def _gathered(self, share: int, once: Curve) -> list[Sides]:
        """With no share for device 0, all that it holds is what gathering costs."""
        flow, module = ScatterGather([self._device] * 2, self._work.batchnorm, quorum=1), self._replica.modules[0]

        call = (self._work.recomputation or Recomputation(module, False, 0)).forward

        class Net(nn.Module):
            def forward(self, /, *args: Any, **kwargs: Any) -> Any:
                shares = [0, count_rows((args, kwargs)) or 0]
                return flow(lambda replica, shard: call(replica, *shard[0], **shard[1]), module, (args, kwargs), shares)

        def run(batch: Any) -> None:
            heartbeat.beat("planning")
            with self._update.autocast(self._device):
                loss, _ = score(self._work.loss_fn(Net(), pytree.map_tensors(self._stream.load, batch)))
            loss.backward()
            module.zero_grad()

        in_replicas: list[Sides] = [((0, 0), (self._weights + fixed, per_row)) for fixed, per_row in once.lines]
        if isinstance(self._work.loss_fn, WholeBatchLoss):
            return in_replicas
        try:
            run(self._work.training(self._rows[1]))
        except SplitError:  # the task then runs inside the replicas, and nothing is gathered
            return in_replicas
        lines = self._lines(run, self._work.training, fresh=True)
        return [*lines.values(), *self._summing_biases(lines, share)]

    def _summing_biases(self, lines: dict[Any, Sides], share: int) -> Iterator[Sides]:
        """These moments can be a replica's peak only here, where it has none of the loss's larger tensors."""
        if self._gpu is None:
            return
        card, (small, large) = torch.cuda.get_device_properties(self._gpu), self._timelines
        threads = card.multi_processor_count * card.max_threads_per_multi_processor
        for op, (terms, columns) in large.bias_sums.items():
            if op in lines:
                a, b = _through(small.points[op][1][0], large.points[op][1][0], self._rows)
                c, d = bias_scratch(terms / self._rows[1], columns, share, threads)
                yield lines[op][0], (a + c, b + d)

    def _loss_cost(self, task: WholeBatchLoss) -> LossCost:
        """From the features of a few rows, repeated."""
        replica, stream, batch = self._replica, self._stream, self._work.training(self._rows[1])
        shard = pytree.map_tensors(stream.load, batch)
        few, _ = replica.forward(lambda model: _features(task, stream, model, shard), self._sync, [2])
        few = replace(few, tensors=[tensor.detach() for tensor in few.tensors])

        def run(rows: int) -> None:
            heartbeat.beat("planning")
            order = torch.arange(rows, device=self._device) % few.rows
            many = replace(few, tensors=[tensor[order] for tensor in few.tensors])
            replica.train(None, self._sync, [rows], loss_fn=GatheredLoss(task.loss, [many], stream))

        def peak(rows: int) -> float:
            with (timeline := Timeline([self._device] * 2, self._gpu)).counting(), no_collection():
                run(rows)
            return max(sum(sizes[0]) for sizes in timeline.points.values())

        self._train(batch)
        before, size = _bytes(replica.grads), max(self._work.batch, 1)
        growth = fit_growth(peak, size, available(self._device) / 2)
        return LossCost(_bytes(few.tensors) / few.rows, _bytes(replica.grads) - before, *growth)

    def costs(self, gathered_share: int = 0) -> Costs:
        """Measure the workload. With `gathered_share`, a replica's likely rows, DataParallel's flow too."""
        work, replica = self._work, self._replica
        before = torch.cuda.memory_allocated(self._gpu) if self._gpu else 0
        self._train(work.training(self._rows[1]))  # whatever is made once and kept is made now
        grads = _bytes(replica.grads)
        replica.drop_grads()
        workspace = torch.cuda.memory_allocated(self._gpu) - before if self._gpu else 0
        once = self._curve(self._train, work.training, fresh=True)
        small, large = self._timelines
        per_row = max(_through(small.allocated, large.allocated, self._rows)[1], 1)
        pass_rows = len(large.points) * _BYTES_PER_LAUNCH.get(self._device.type, 1) / per_row
        repeated = self._curve(self._train, work.training, fresh=False)
        bucketed = self._bucketed()
        evaluation = self._curve(self._evaluate, work.evaluation, fresh=True) if work.evaluation else Curve(((0, 0),))
        state = self._state()
        lines = self._gathered(gathered_share, once) if gathered_share else ()
        costs = Costs(self._weights, grads, max(workspace, 0), state, once, repeated, evaluation, lines, pass_rows)
        costs = replace(costs, recomputed=work.recomputation is not None, bucketed=bucketed)
        if not isinstance(work.loss_fn, WholeBatchLoss):
            return costs
        loss = self._loss_cost(work.loss_fn)
        return replace(costs, grads=grads + loss.grads, whole_batch=loss)

    def seconds(self, rows: int) -> float:
        """The quickest of a few passes, after one to warm up."""
        batch, times = self._work.training(rows), list[float]()
        while len(times) < 2 or (len(times) < 5 and times[-1] < _LONGEST_TIMED_S):
            synchronize([self._device])
            start = time.perf_counter()
            self._train(batch)
            synchronize([self._device])
            times.append(time.perf_counter() - start)
            self._replica.drop_grads()
        return min(times)

    def speed(self, most: int) -> tuple[float, float]:
        """Seconds per pass and per row, from ever larger passes: small ones show only the cost of launching."""
        most = min(most, self._work.most_rows or most)
        points = [(self._rows[0], self.seconds(self._rows[0]))]
        with suppress(torch.OutOfMemoryError):
            while points[-1][0] < most and (len(points) < 2 or points[-1][1] < _LONGEST_TIMED_S):
                points.append((rows := min(most, 4 * points[-1][0]), self.seconds(rows)))
        (few, short), (many, long) = points[max(len(points) - 2, 0)], points[-1]
        row_s = min(max((long - short) / max(many - few, 1), long / many / 100), long / many)
        return long - row_s * many, row_s
