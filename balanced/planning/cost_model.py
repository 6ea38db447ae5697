"""Predicting each device's peak memory and time under a strategy, from the profiler's measurements."""

import heapq
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from balanced.comm.buckets import bucket_bytes
from balanced.core.split import Splitter
from balanced.memory import solver
from balanced.memory.solver import Curve, Device, Plan
from balanced.planning.profiler import Costs
from balanced.utils.capabilities import STRATEGIES, Capabilities
from balanced.utils.units import format_bytes

_SLOW = 3.0  # times the quickest device's time per row
_RECOMPUTING = 1.25  # times the time of a row
_PLACINGS = 8  # tries at placing tensors that cannot be cut
Search = Callable[[Sequence[Device], float], Plan | None]  # (devices, bytes of state to place)


@dataclass(frozen=True)
class Speed:
    """A device's seconds for a pass, and for each row in it."""

    pass_s: float
    row_s: float


@dataclass(frozen=True)
class CostModel:
    """One strategy's memory and time on some devices, as the solver takes them, and the search for a plan."""

    strategy: str
    costs: Sequence[Costs]  # by device
    budgets: Sequence[int]
    speeds: Sequence[Speed] | None = None  # None: the devices are identical
    virtual: bool = False
    batchnorm: bool = False  # whole-batch statistics, which more micro-batches would change
    graphs: bool = False
    shard_optimizer: bool | None = None
    recomputing: Sequence[Costs] | None = None  # what a device may have in place of its `costs`
    normalises: bool = False  # by batch statistics, be they the whole batch's or not
    graphs_optional: bool = False
    averaged: Sequence[int] | None = None  # each device's bytes of the weight average

    @property
    def _strategy(self) -> Capabilities:
        return STRATEGIES[self.strategy]

    @property
    def _spread(self) -> bool:
        """Whether the plan decides which device holds how much optimizer state."""
        sharded = self._strategy.persistent_replicas and self.shard_optimizer is not False
        return sharded and self.costs[0].state.divisible

    @property
    def _movable_state(self) -> float:
        return self.costs[0].state.total if self._spread else 0.0

    def devices(self, micro_batch: int, batch: int) -> list[Device]:
        """The solver's devices. `micro_batch` is the rows of all devices, which matters if outputs are gathered."""
        made: dict[tuple[int, bool, tuple[int, ...]], Device] = {}
        devices, pooled = [], self.graphs and self._strategy.persistent_replicas
        for index, (costs, budget, owned) in enumerate(zip(self.costs, self.budgets, self._owned(), strict=True)):
            if (key := (id(costs), index == 0, owned)) not in made:
                device = self._device(costs, index == 0, owned, micro_batch)
                made[key] = _with_loss(device, costs, index == 0, batch, pooled)
            device = made[key] + self.averaged[index] if self.averaged else made[key]
            devices.append(replace(device, budget=budget, **self._timing(index)))
        return devices

    def _owned(self) -> list[tuple[int, ...]]:
        """For each device, the sizes of the tensors whose optimizer state it holds whatever the plan."""
        sizes, count = self.costs[0].state.sizes, len(self.costs)
        if not self._strategy.process_per_device:
            return [() if self._spread else sizes] + [()] * (count - 1)
        if not self.shard_optimizer or self._strategy.shards_weights:  # whose `sizes` are those of one rank
            return [sizes] * count
        # As torch shards: whole tensors, the largest first, each to the emptiest rank.
        ranks: list[tuple[int, int, tuple[int, ...]]] = [(0, rank, ()) for rank in range(count)]
        for size in sorted(sizes, reverse=True):
            total, rank, owned = ranks[0]
            heapq.heapreplace(ranks, (total + size, rank, (*owned, size)))
        return [owned for _, _, owned in sorted(ranks, key=lambda entry: entry[1])]

    @property
    def _apart(self) -> bool:
        return self._strategy.persistent_replicas and len(self.costs) > 1 and not self.virtual

    def _timing(self, index: int) -> dict[str, Any]:
        factor = _RECOMPUTING if self.recomputing and self.costs[index].recomputed else 1.0
        if self.speeds is None:  # no clock is involved; on shared hardware every split takes as long
            return {} if self.virtual else {"row_s": factor, "pass_s": factor * self.costs[index].pass_rows}
        own, best = self.speeds[index], min(self.speeds, key=lambda speed: speed.row_s)
        slow = own.row_s > _SLOW * best.row_s
        # In one process a slow device's Python holds the others up, so it must gain more than that to take part.
        join_s = best.pass_s if slow and not self._strategy.process_per_device else 0.0
        return {"row_s": factor * own.row_s, "pass_s": factor * own.pass_s, "join_s": join_s, "slow": slow}

    def _device(self, costs: Costs, first: bool, owned: Sequence[int], micro_batch: int) -> Device:
        state, count = costs.state, len(self.costs)
        if self._strategy.gathers_outputs and count > 1:
            return self._gathering(costs, first, micro_batch)
        held = state.total * sum(owned) / max(sum(state.sizes), 1)
        base = costs.weights + costs.workspace + held
        once, repeated, evaluation, idle = costs.once, costs.repeated, costs.evaluation, float(costs.grads)
        staging, summing = 2 * bucket_bytes(costs.weights, count) if self._apart else 0, None
        if self.graphs and self._strategy.persistent_replicas:  # gradients and the reduce's buffers stay
            once = repeated = repeated + staging
            evaluation += costs.grads + staging
        if self._strategy.shards_weights:
            idle += costs.serving
        elif self._strategy.process_per_device:
            # DDP's buckets take each gradient as it is made, unless the all-reduce must wait for SyncBatchNorm.
            waits = self.batchnorm and count > 1
            once, repeated = (once + costs.grads if waits else costs.bucketed or repeated), repeated + costs.grads
            evaluation += costs.grads
        stepped = state.sizes if self._spread and not state.total else owned  # with no state, every device steps some
        updating = base + costs.grads + state.spike_of(stepped) + held * state.scratch
        if self._spread and state.total:
            idle, summing = staging, costs.grads / state.total
        once, repeated = (once | evaluation) + base, (repeated | evaluation) + base
        # Any device that is given state may own the largest tensor.
        return Device(0, base + idle, once, repeated, updating + staging, state.scratch, state.spike, summing=summing)

    def _gathering(self, costs: Costs, first: bool, micro_batch: int) -> Device:
        workspaces = 2 * costs.workspace  # backward has a thread of its own
        if not first:
            curve = Curve.of(replica for _, replica in costs.gathered) + workspaces
            return Device(0, 0, curve, curve)
        base = costs.weights + workspaces + costs.state.total
        # Device 0 runs the module itself, so the copy of the weights on the replica's side is not its cost.
        lines = [(a + b * micro_batch + max(c - costs.weights, 0), d) for (a, b), (c, d) in costs.gathered]
        # The others' gradients arrive one replica at a time, between cards in buckets, and join the sum so far.
        # Autograd then adds that to device 0's own, out of place.
        largest = max(costs.state.sizes, default=0)
        arrival = costs.grads + (0 if self.virtual else largest) if len(self.costs) > 2 else 0
        summing = costs.grads + max(arrival, largest)
        # Under SyncBatchNorm the replicas end their backward passes together, so gradients can arrive early.
        passing = Curve.of(lines) + costs.grads * self.batchnorm
        idle, curve = max(passing(0), summing) + base, (passing | Curve(((summing + costs.grads, 0),))) + base
        updating = base + costs.grads + costs.state.spike + costs.state.total * costs.state.scratch
        return Device(0, idle, curve, curve + costs.grads, updating, carried=costs.grads)

    def assess(self, splitter: Splitter, batch: int) -> Plan:
        """What a given split would take."""
        devices, shares = self.devices(-(-batch // splitter.accumulate), batch), splitter.shares(batch)

        def fitting(devices: Sequence[Device], state: float) -> Plan | None:
            found = solver.assess(devices, shares, splitter.accumulate, state)
            return found if found.fits(devices) else None

        plan = self._exact(solver.assess(devices, shares, splitter.accumulate, self._movable_state))
        if self.fits(plan) or not self.costs[0].state.forms:
            return plan
        return self._search(devices, batch, fitting) or plan

    def _holding(self, state_split: Sequence[int], batch: int) -> list[Device]:
        """Once the state has its place, each device's largest tensor is known, and with it the step's spike."""
        state, devices = self.costs[0].state, []
        owned = state.owned(state_split, self._apart)
        for device, costs, held, parts in zip(self.devices(0, batch), self.costs, state_split, owned, strict=True):
            device = replace(device, spike=costs.state.spike_of(parts))
            devices.append(device.holding(state.total * sum(parts) / sum(state.sizes) if state.forms else held))
        return devices

    def _exact(self, plan: Plan) -> Plan:
        if not any(plan.state):
            return plan
        devices = self._holding(plan.state, sum(plan.split))
        return replace(plan, peaks=solver.assess(devices, plan.split, plan.accumulate, 0).peaks)

    def _search(self, devices: list[Device], batch: int, search: Search) -> Plan | None:
        """The solver takes state to be divisible. Tensors that cannot be cut are placed first, and rows after them."""
        devices = list(devices)
        for _ in range(_PLACINGS):
            found = search(devices, self._movable_state)
            if not (found and any(found.state) and self.costs[0].state.forms):
                return found and self._exact(found)
            if around := search(self._holding(found.state, batch), 0):
                return replace(around, state=found.state)
            owners = [i for i, held in enumerate(found.state) if held]
            if len(owners) == 1:
                break
            least = min(owners, key=found.state.__getitem__)
            devices[least] = replace(devices[least], spike=math.inf)  # it gets no state
        return None

    def fits(self, plan: Plan) -> bool:
        """Whether every peak is within its budget."""
        return all(peak <= budget for peak, budget in zip(plan.peaks, self.budgets, strict=True))

    def best(self, batch: int, accumulate: int = 1, more: bool = True) -> Plan | None:
        """The best plan that fits. Without `more` it has exactly `accumulate` micro-batches."""

        def search(count: int, trade: bool, devices: Sequence[Device], state: float) -> Plan | None:
            return solver.plan(devices, batch, state, count, trade)

        if more and (self._strategy.even_chunks or not self._strategy.gathers_outputs):
            trade = not (self.virtual or self.batchnorm or self.costs[0].whole_batch)  # a second pass never pays
            return self._search(self.devices(batch, batch), batch, partial(search, accumulate, trade))
        for count in _counts(accumulate, batch if more else accumulate):  # device 0's costs depend on the count
            found = self._search(self.devices(-(-batch // count), batch), batch, partial(search, count, False))
            if found and found.accumulate == count:
                return found
        return None

    def find(self, splitter: Splitter, batch: int, auto: bool) -> Plan | None:
        """The plan for a run: any split if `auto`, else `splitter`'s, in more micro-batches if it must.

        A device recomputes only if one row is too large for it, or to spare BatchNorm micro-batches. If that is not
        enough, optional graphs go: they keep the gradients beside the activations.
        """
        plan = self._find_recomputing(splitter, batch, auto)
        if self.graphs and self.graphs_optional and not self.settles(plan, splitter):
            eager = replace(self, graphs=False).find(splitter, batch, auto)
            if eager and (plan is None or self.settles(eager, splitter)):
                return replace(eager, eager=True)
        return plan

    def _find_recomputing(self, splitter: Splitter, batch: int, auto: bool) -> Plan | None:
        plain = self._find(splitter, batch, auto)
        if self.recomputing is None or self.settles(plain, splitter):
            return plain
        devices = set(range(len(self.costs)))
        best = self.recomputing_on(devices)._find(splitter, batch, auto)
        if best is None or (plain and plain.accumulate <= best.accumulate):
            return plain
        trial = best.splitter if self.normalises else replace(best.splitter, accumulate=max(best.split))
        for index in sorted(devices, key=self.budgets.__getitem__, reverse=True):
            if self.fits(self.recomputing_on(devices - {index}).assess(trial, batch)):
                devices.remove(index)
        return self.recomputing_on(devices)._find(splitter, batch, auto) or best

    def settles(self, plan: Plan | None, asked: Splitter) -> bool:
        """Whether there is a plan, and it leaves BatchNorm's result as it is."""
        return plan is not None and not (self.normalises and plan.accumulate > asked.accumulate)

    @property
    def recomputed(self) -> frozenset[int]:
        """The devices whose `costs` are with recomputation."""
        return frozenset(index for index, costs in enumerate(self.costs) if costs.recomputed)

    def recomputing_on(self, devices: Collection[int]) -> "CostModel":
        """The model in which those devices recompute too, if they may."""
        other = self.recomputing or self.costs
        return replace(self, costs=[other[i] if i in devices else own for i, own in enumerate(self.costs)])

    def _find(self, splitter: Splitter, batch: int, auto: bool) -> Plan | None:
        if auto and (found := self.best(batch, splitter.accumulate)):
            return replace(found, recomputing=self.recomputed)
        # Also after `best`, which allows for a larger spike than most devices get.
        for count in _counts(splitter.accumulate, max(splitter.shares(batch))):
            if self.fits(tried := self.assess(replace(splitter, accumulate=count), batch)):
                return replace(tried, recomputing=self.recomputed)
        return None

    def fullest(self, splitter: Splitter, batch: int) -> tuple[int, int]:
        """The device that is furthest over its budget in micro-batches of one row, with its peak."""
        leanest = replace(self.recomputing_on(range(len(self.costs))), graphs=self.graphs and not self.graphs_optional)
        least = leanest.assess(replace(splitter, accumulate=batch), batch)
        worst = max(range(len(self.budgets)), key=lambda i: least.peaks[i] / self.budgets[i])
        return worst, least.peaks[worst]

    def refusal(self, splitter: Splitter, batch: int, setting: str) -> str:
        """The error message for a batch that no plan fits. `setting` is the source of the budgets."""
        worst, peak = self.fullest(splitter, batch)
        costs = (self.recomputing or self.costs)[worst]
        per_row = costs.once.lines[-1][1]
        if costs.whole_batch and not worst and self.fits(self.assess(replace(splitter, accumulate=1), 1)):
            return (
                f"{setting} cannot be met: device 0 needs {format_bytes(peak)}, and its budget is "
                f"{format_bytes(self.budgets[0])}. The loss of the WholeBatchLoss takes "
                f"{format_bytes(costs.whole_batch.peak(batch))} there for {batch} rows, whatever the micro-batches. "
                "Raise the budget, use a smaller batch or smaller features, or compute the loss in checkpointed chunks."
            )
        average = f" and {format_bytes(self.averaged[worst])} of weight average" if self.averaged else ""
        sharding = "" if self._strategy.shards_weights else "sharded weights (parallel=fsdp), "
        return (
            f"{setting} cannot be met: device {worst} needs {format_bytes(peak)} even in micro-batches "
            f"of one sample{' with recomputation' * costs.recomputed}, and its budget is "
            f"{format_bytes(self.budgets[worst])}. The fixed cost is "
            f"{format_bytes(costs.weights)} of weights, {format_bytes(costs.grads)} of gradients and "
            f"{format_bytes(costs.workspace)} of workspace, with {format_bytes(costs.state.total)} of optimizer state "
            f"to place{average}; a sample takes {format_bytes(per_row)}. Raise the budget, or use bf16, shorter "
            f"inputs, an optimizer with less state, {sharding}more devices or a smaller model."
        )


def _with_loss(device: Device, costs: Costs, first: bool, batch: int, pooled: bool) -> Device:
    """`device` with what a `WholeBatchLoss` adds. Device 0 takes the loss, with a share or without."""
    if (loss := costs.whole_batch) is None:
        return device
    held = 2 * loss.features * batch  # its features and their gradients, between two passes: at most the batch's
    if not first:
        return replace(device, repeated=device.repeated + held)
    # In one pass the loss comes on top of the activations. Between two there are none, but graphs keep their memory.
    taking = device.idle + loss.peak(batch)
    repeated = (device.repeated + (held + loss.grads)) | Curve(((taking, 0),))
    if pooled:
        repeated = device.repeated + (held + loss.peak(batch))
    return replace(device, idle=taking, once=device.once + loss.peak(batch), repeated=repeated)


def _counts(first: int, last: int) -> list[int]:
    """Micro-batch counts to try: every small one, then a quarter more each time."""
    counts = [first]
    while counts[-1] < last:
        counts.append(min(last, counts[-1] + max(1, counts[-1] // 4)))
    return counts
