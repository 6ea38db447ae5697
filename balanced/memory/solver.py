"""Choosing shares, micro-batches and the shards of optimizer state. Pure arithmetic: nothing is measured here."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from balanced.core.split import Splitter

_MORE_MICRO_BATCHES = 12  # counts tried beyond the fewest that fit
_HALVINGS = 36


@dataclass(frozen=True)
class Curve:
    """Peak bytes by rows. Each moment of a pass is a straight line in the rows, and the peak is the highest."""

    lines: tuple[tuple[float, float], ...]  # (bytes, bytes per row)
    few: "Curve | None" = None  # the peak wherever it is lower: while the rows do not fill a chunk of the loss

    @classmethod
    def of(cls, lines: Iterable[tuple[float, float]]) -> "Curve":
        """Keeps only the lines that are the highest somewhere."""
        hull: list[tuple[float, float]] = []
        for a, b in sorted({(a, max(b, 0.0)) for a, b in lines}, key=lambda line: (line[1], line[0])):
            while hull and (hull[-1][0] <= a or (len(hull) > 1 and _hidden(hull[-2], hull[-1], (a, b)))):
                hull.pop()
            hull.append((a, b))
        return cls(tuple(hull))

    def __call__(self, rows: float) -> float:
        peak = max(a + b * rows for a, b in self.lines)
        return min(peak, self.few(rows)) if self.few else peak

    def __add__(self, more: float) -> "Curve":
        return Curve(tuple((a + more, b) for a, b in self.lines), self.few and self.few + more)

    def __or__(self, other: "Curve") -> "Curve":
        few = (self.few or self) | (other.few or other) if self.few or other.few else None
        return Curve(Curve.of(self.lines + other.lines).lines, few)

    def rows_within(self, budget: float, most: int) -> int:
        """The most rows that fit `budget`, up to `most`."""
        few = self.few.rows_within(budget, most) if self.few else 0
        for a, b in self.lines:
            if a + b * most > budget:
                most = int((budget - a) // b) if a < budget else 0
        return max(most, few)


def _hidden(low: tuple[float, float], middle: tuple[float, float], high: tuple[float, float]) -> bool:
    return (low[0] - high[0]) * (middle[1] - low[1]) <= (low[0] - middle[0]) * (high[1] - low[1])


@dataclass(frozen=True)
class Device:
    """One device's budget, and its bytes and seconds as functions of its share and its optimizer state."""

    budget: float
    idle: float  # bytes with no share
    once: Curve  # with the share in one pass
    repeated: Curve  # in several, which hold gradients throughout
    updating: float = 0.0  # bytes during the optimizer's step, apart from its state
    scratch: float = 0.0  # that step's extra bytes per byte of state
    spike: float = 0.0  # and for holding any state at all
    carried: float = 0.0  # extra bytes with no share, if there are several micro-batches
    row_s: float = 0.0
    pass_s: float = 0.0
    join_s: float = 0.0  # once per step, for taking part at all
    slow: bool = False  # holds optimizer state only if the others are full
    # Given if, with no share, it holds only the gradients that it steps: their bytes per byte of state.
    summing: float | None = None

    def peak(self, share: int, accumulate: int, state: float = 0.0) -> float:
        curve = self.once if accumulate == 1 else self.repeated
        working = curve(-(-share // accumulate)) if share else self.idle + self.carried * (accumulate > 1)
        updating, per_byte = self._stepping(share)
        return max(working + state, updating + (state and self.spike + state * per_byte))

    def _stepping(self, share: int) -> tuple[float, float]:
        """Bytes in the optimizer's step, and more for each byte of state."""
        if share or self.summing is None:
            return self.updating, 1 + self.scratch
        return self.idle, 1 + self.scratch + self.summing

    def holding(self, state: float) -> "Device":
        """With that state as part of its fixed costs."""
        idle, updating = self.peak(0, 1, state), self.updating + (state and self.spike + state * (1 + self.scratch))
        return replace(self + state, idle=idle, updating=updating)

    def __add__(self, size: float) -> "Device":
        """With `size` more bytes at all times."""
        once, repeated = self.once + size, self.repeated + size
        return replace(self, idle=self.idle + size, once=once, repeated=repeated, updating=self.updating + size)

    def seconds(self, share: int, accumulate: int) -> float:
        return self.join_s + min(share, accumulate) * self.pass_s + share * self.row_s if share else 0.0

    def share_within(self, size: float, accumulate: int, most: int) -> int:
        curve = self.once if accumulate == 1 else self.repeated
        return min(most, accumulate * curve.rows_within(size, most))

    def share_by(self, seconds: float, accumulate: int, most: int) -> int:
        if self.seconds(most, accumulate) <= seconds:
            return most
        left = seconds - self.join_s
        if left < accumulate * (self.pass_s + self.row_s):
            return max(0, int(left // (self.pass_s + self.row_s))) if left > 0 else 0
        return int((left - accumulate * self.pass_s) // self.row_s)

    def state_within(self, size: float, share: int, accumulate: int) -> float:
        updating, per_byte = self._stepping(share)
        return max(0.0, min(size - self.peak(share, accumulate), (size - updating - self.spike) / per_byte))


@dataclass(frozen=True)
class Plan:
    """A split, a count of micro-batches and the shards of optimizer state, with their predicted peaks and time."""

    split: tuple[int, ...]
    accumulate: int
    state: tuple[int, ...]  # bytes of optimizer state that each device was given
    peaks: tuple[int, ...]
    seconds: float
    recomputing: frozenset[int] = frozenset()  # the devices that do
    eager: bool = False  # it fits only without the CUDA graphs that the run would have

    @property
    def splitter(self) -> Splitter:
        """The splitter with exactly these shares."""
        return Splitter(len(self.split), None, self.split, self.accumulate)

    @property
    def state_split(self) -> list[int] | None:
        """`state`, or None if there is none to place."""
        return list(self.state) if any(self.state) else None

    def fits(self, devices: Sequence[Device]) -> bool:
        """Whether every peak is within its device's budget."""
        return all(peak <= device.budget for peak, device in zip(self.peaks, devices, strict=True))


def _threshold(enough: Callable[[float], bool], high: float) -> tuple[float, float]:
    """Two close values, of which only the second is `enough`. `high` must be."""
    low = 0.0
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return low, high


def _place_state(devices: Sequence[Device], split: Sequence[int], accumulate: int, state: float) -> list[float]:
    """Spread `state` bytes so that the fullest device, as a fraction of its budget, is as empty as can be."""

    def capacity(fraction: float, slow_too: bool) -> list[float]:
        pairs = zip(devices, split, strict=True)
        return [d.state_within(fraction * d.budget, n, accumulate) if slow_too or not d.slow else 0.0 for d, n in pairs]

    if not state:
        return [0.0] * len(devices)
    slow_too, high = sum(capacity(1.0, False)) < state, 1.0
    while sum(capacity(high, slow_too)) < state:  # it does not fit: show by how much
        high *= 2
    parts = capacity(_threshold(lambda fraction: sum(capacity(fraction, slow_too)) >= state, high)[1], slow_too)
    scale = state / sum(parts)
    return [part * scale for part in parts]


def assess(devices: Sequence[Device], split: Sequence[int], accumulate: int, state: float) -> Plan:
    """The plan for a given split, whether or not it fits."""
    parts = _place_state(devices, split, accumulate, state)
    peaks = [round(d.peak(n, accumulate, part)) for d, n, part in zip(devices, split, parts, strict=True)]
    seconds = max(d.seconds(n, accumulate) for d, n in zip(devices, split, strict=True))
    return Plan(tuple(split), accumulate, tuple(map(round, parts)), tuple(peaks), seconds)


def _caps(devices: Sequence[Device], accumulate: int, batch: int) -> list[int]:
    return [d.share_within(d.budget, accumulate, batch) if d.updating <= d.budget else 0 for d in devices]


def _in_least_time(devices: Sequence[Device], caps: list[int], accumulate: int, batch: int) -> tuple[float, list[int]]:
    """The least step time, and the most that each device can take in it."""

    def by(seconds: float) -> list[int]:
        return [device.share_by(seconds, accumulate, cap) for device, cap in zip(devices, caps, strict=True)]

    longest = max(device.seconds(cap, accumulate) for device, cap in zip(devices, caps, strict=True))
    seconds = _threshold(lambda limit: sum(by(limit)) >= batch, longest)[1] * (1 + 1e-12)
    return seconds, by(seconds)


def _evenly_full(devices: Sequence[Device], caps: list[int], accumulate: int, batch: int) -> list[int]:
    def within(fraction: float) -> list[int]:
        return [d.share_within(fraction * d.budget, accumulate, cap) for d, cap in zip(devices, caps, strict=True)]

    low, high = _threshold(lambda fraction: sum(within(fraction)) >= batch, 1.0)
    shares, most = within(low), within(high)
    if sum(shares) > batch:  # only if memory is free
        shares = [0] * len(devices)
    left = batch - sum(shares)
    while left:  # devices that tie take turns
        open_ = [i for i in range(len(devices)) if shares[i] < most[i]]
        each = max(1, left // len(open_))
        for i in open_:
            more = min(each, most[i] - shares[i], left)
            shares[i], left = shares[i] + more, left - more
    return shares


def plan(
    devices: Sequence[Device], batch: int, state: float = 0.0, accumulate: int = 1, trade: bool = True
) -> Plan | None:
    """The fastest plan within the budgets, and of those the most evenly full. None if nothing fits.

    It has at least `accumulate` micro-batches, and more than it needs only if it may `trade` them for time.
    """
    if any(device.peak(0, 1) > device.budget for device in devices):
        return None

    def fitting(count: int) -> Plan | None:
        caps = _caps(devices, count, batch)
        if sum(caps) < batch:
            return None
        for limits in _in_least_time(devices, caps, count, batch)[1], caps:  # the state may need the slower one
            if (found := assess(devices, _evenly_full(devices, limits, count, batch), count, state)).fits(devices):
                return found
        return None

    best = fitting(accumulate)
    if best is None:
        counts = range(accumulate + 1, max(batch, accumulate + 1) + 1)
        start = bisect_left(counts, True, key=lambda count: sum(_caps(devices, count, batch)) >= batch)
        best = fitting(counts[start]) if start < len(counts) else None
        if best is None and start < len(counts) and fitting(counts[-1]):
            best = fitting(counts[bisect_left(counts, True, start, key=lambda count: fitting(count) is not None)])
    if best is None or not trade:
        return best
    unlimited = _in_least_time(devices, [batch] * len(devices), best.accumulate, batch)[0]
    times = {}
    for count in range(best.accumulate + 1, best.accumulate + 1 + _MORE_MICRO_BATCHES * (best.seconds > unlimited)):
        if sum(caps := _caps(devices, count, batch)) >= batch:
            times[count], most = _in_least_time(devices, caps, count, batch)
            if all(share < cap for share, cap in zip(most, caps, strict=True)):
                break  # memory no longer holds any device back
    quickest = min(times, key=lambda count: round(math.log(times[count] or 1), 9), default=None)
    other = fitting(quickest) if quickest and times[quickest] < best.seconds else None
    return other if other and other.seconds < best.seconds else best
