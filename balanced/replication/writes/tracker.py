"""Noticing what forward passes wrote to their replicas, and deciding what all replicas are to hold.

A write that all replicas made alike does not depend on the batch, so copying it to the idle ones gives what one device
would hold. Where they differ, all follow the replica with the largest share, and a warning names what was written.
"""

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from balanced.core.devices import DeviceStream, hardware_name
from balanced.replication.module_state import ABSENT, Entry, ModuleState, holds_hooks
from balanced.replication.sync_batchnorm.layers import DEVICE0
from balanced.replication.writes.audit import AuditSchedule
from balanced.replication.writes.checksum import Checksum, TensorDigest, agree, checksums, digest
from balanced.utils.errors import ReplicaWarning
from balanced.utils.torch_internals import BUFFERS, BatchNorm

Gather = Callable[[list[Any]], list[Any]]  # from this process's reports to those of all processes
_SHOWN = 4
_COUNTING = 3  # passes in a row in which a number must grow by the rows to be taken for a count of them
_FROM_ROWS = (
    "The forward pass writes {} from its rows, and each device sees only its share, so training differs from one "
    "device's. All devices keep the values of the largest share. For one device's result, write that outside forward, "
    "from the whole batch."
)
_REPEATED = (
    "The forward pass writes {} in every micro-batch, so more often than with the whole batch at once. "
    "Use accumulate=1 and leave room for the batch, or write that outside forward."
)


class _Report(NamedTuple):
    """What one replica tells the others of its pass."""

    rows: int
    hardware: str
    entries: set[Entry]
    touched: set[str]
    changed: set[str]  # by their values
    checksums: dict[str, Checksum]


def _differing(a: dict[str, Checksum], b: dict[str, Checksum]) -> set[str]:
    return {path for path, own in a.items() if b.get(path, own) != own}


class Watch:
    """Finds what one replica's pass over `rows` rows writes to it. With no rows the replica is idle.

    One that is not `thorough` reads only the tensors' version counters, until it is told to `look` at everything.
    """

    def __init__(self, state: ModuleState, stream: DeviceStream, rows: int, thorough: bool = True) -> None:
        self.state, self.stream, self.rows, self.thorough = state, stream, rows, thorough
        self._before = (state.versions(not thorough), state.modes()) if rows else None
        self.entries: set[Entry] = set()
        self.touched: set[str] = set()
        self.outdated = False  # whether `state` must be taken anew

    def look(self, at_attributes: bool = True) -> bool:
        """After the pass: whether it wrote anything that shows without reading the values."""
        state = self.state
        if self._before is None:
            return False
        self.touched = state.touched(self._before[0]) - state.rnn_weights
        self.outdated = at_attributes and not state.unchanged()
        self.entries = state.changes() if self.outdated else set()
        if at_attributes and (modes := state.modes()) != self._before[1]:
            paths = zip(state.objects, modes, self._before[1], strict=False)
            self.entries |= {(path, "training") for path, now, before in paths if now != before}
        return bool(self.touched or self.entries)

    def checksums(self) -> dict[str, Checksum]:
        """The checksums of the replica's tensors now. The host waits for its stream."""
        with self.stream.scope():
            return checksums(self.state.watched)

    def report(self, before: dict[str, Checksum]) -> _Report:
        sums, hardware = self.checksums(), hardware_name(self.stream.device)
        return _Report(self.rows, hardware, self.entries, self.touched, _differing(sums, before), sums)

    def digests(self, entries: Iterable[Entry], paths: Iterable[str]) -> dict[Any, list[Any]]:
        values = {entry: self.state.read(entry) for entry in entries}
        # The keys of a dict of hooks are running numbers, which differ between replicas.
        values |= {e: list(hooks.values()) for e, hooks in values.items() if holds_hooks(e) and hooks is not ABSENT}
        with self.stream.scope():
            tensors = {path: list(digest(self.state.tensors.get(path))) for path in paths}
            return tensors | {entry: list(digest(value)) for entry, value in values.items()}


@dataclass
class Writes:
    """What the replicas are to take over from the one at position `lead`."""

    lead: int
    tensors: list[str] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    new_tensors: bool = False  # in those entries
    per_share: set[Entry] = field(default_factory=set)  # their tensors are to warn when they are used
    own: set[Entry] = field(default_factory=set)  # they have a replica's rows, so only idle replicas take them over


class WriteTracker:
    """Compares the replicas of one module after their passes. Under `ddp` every rank has one, and all decide alike."""

    def __init__(self) -> None:
        self.schedule = AuditSchedule()
        self.named: set[str] = set()
        self.written: set[str] = set()  # every tensor that a pass has been seen to write
        self.unpooled: set[str] = set()  # the caller copies these
        self.exempt: set[str] = set()  # those, and buffers that hold a replica's own rows
        self._in_step: dict[str, list[Any]] = {}  # what this step's earlier passes wrote, with its digest
        self._counts: dict[str, tuple[float, int]] = {}
        self._pending: list[str] = []

    def track(self, state: ModuleState, batchnorm: str, *functions: Any) -> None:
        """Start on a module that is new, or has new layers or hooks. `functions` run in its passes too."""
        self.schedule.read_code(state, *functions)
        self.unpooled = unpooled_statistics(state, batchnorm)
        self.exempt |= self.unpooled

    def begin_step(self, mode: Any, waived: bool = False) -> bool:
        """Whether this step is audited."""
        self._in_step.clear()
        return self.schedule.due(mode, waived)

    def compare(
        self, watches: Sequence[Watch], before: dict[str, Checksum] | None, gather: Gather = list, passes: int = 1
    ) -> Writes:
        """Decide what all replicas are to hold, after `look`. An audit gives `before`, which is brought up to date."""
        reports: list[_Report] = gather([watch.report(before or {}) for watch in watches])
        active = [i for i, report in enumerate(reports) if report.rows]
        lead = max(active, key=lambda i: reports[i].rows)
        sums, state = reports[lead].checksums, watches[0].state
        touched = set().union(*(report.touched for report in reports)) - self.exempt
        changed = set().union(*(report.changed for report in reports)) - self.exempt
        ignored = self.exempt
        if len({report.hardware for report in reports}) > 1:  # whose optimizers may round differently
            ignored = ignored | {path for path, t in state.watched.items() if t.requires_grad} - touched - changed
        apart = [_differing(report.checksums, sums) - ignored for report in reports]
        written = touched.union(changed, *apart)
        entries = sorted(set().union(*(report.entries for report in reports)), key=repr)
        if before is not None:
            before.update(sums)
        if not written and not entries:
            return Writes(lead)
        if touched or entries:
            self.schedule.extend()
        self.schedule.always |= bool(written - touched - self.written)
        self.written |= written

        scalars = {path for path in changed if path in sums and sums[path][0] in ((), (1,))}
        doubted = sorted(scalars.union(*(apart[i] for i in active)) - self.named)
        digests = gather([watch.digests(entries, doubted) if watch.rows else {} for watch in watches])
        new_tensors = any(isinstance(x, TensorDigest) for e in entries for own in digests for x in own.get(e, ()))
        writes = Writes(lead, sorted(written), entries, new_tensors)
        from_rows = []
        for key, theirs in digests[lead].items():
            name = key if isinstance(key, str) else state.name(key)
            others = [(digests[i].get(key, theirs), reports[i].hardware == reports[lead].hardware) for i in active]
            if all(agree(theirs, own, alike) for own, alike in others):
                rows = reports[lead].rows
                from_rows += [name] if len(active) > 1 and self._counts_rows(name, theirs, rows) else []
            elif isinstance(key, str) or name in state.saved:
                from_rows.append(name)
            else:
                rows_in = [(digests[i][key], reports[i].rows) for i in active]
                from_rows += self._note_attribute(writes, key, name, rows_in)
        self._queue_warning(_FROM_ROWS, from_rows)
        floats = {path for path in changed if path in state.tensors and state.tensors[path].is_floating_point()}
        assigned = {state.name(e): digests[lead][e] for e in entries if e not in writes.per_share}
        assigned = {name: leaves for name, leaves in assigned.items() if _is_float(leaves)}
        again = {name for name, leaves in assigned.items() if not agree(leaves, self._in_step.get(name, leaves), True)}
        again |= floats | (assigned.keys() & state.saved) if passes > 1 else floats & self._in_step.keys()
        self._queue_warning(_REPEATED, sorted(again))
        self._in_step |= {path: [] for path in floats} | assigned
        return writes

    def _note_attribute(self, writes: Writes, entry: Entry, name: str, seen: list[tuple[list[Any], int]]) -> list[str]:
        """For an attribute or a container in which the replicas differ. Returns `name` if it must be named now."""
        shapes = [[leaf.checksum[0] for leaf in leaves if isinstance(leaf, TensorDigest)] for leaves, _ in seen]
        has_rows = all(any(rows in shape for shape in own) for own, (_, rows) in zip(shapes, seen, strict=True))
        if all(shapes) and (has_rows or any(own != shapes[0] for own in shapes)) and not holds_hooks(entry):
            writes.own.add(entry)
            self.exempt.add(name)
        rest = [[leaf for leaf in leaves if not getattr(leaf, "is_tensor", False)] for leaves, _ in seen]
        if _differ_in_rows_alone(rest, [rows for _, rows in seen]):  # as after `self.batch_size = len(x)`
            writes.own.add(entry)
            rest = [[]]
        if entry[0].endswith(f".{BUFFERS}") or holds_hooks(entry) or not all(agree(rest[0], r, True) for r in rest):
            return [name]
        writes.per_share.add(entry)
        return []

    def _counts_rows(self, name: str, leaves: list[Any], rows: int) -> bool:
        """Whether a number counts a replica's rows. Under an even split all agree on it, yet it is not the batch's."""
        value = leaves[0] if len(leaves) == 1 else None
        if isinstance(value, TensorDigest):  # a memory bank counts them by its length
            value = float(value.corner.real.item()) if value.corner.size == 1 else sum(value.checksum[0])
        if not isinstance(value, int | float):
            return False
        last, streak = self._counts.get(name, (0, 0))
        streak = streak + 1 if rows > 1 and value != last and (value - last) % rows == 0 else 0
        self._counts[name] = value, streak
        return streak >= _COUNTING

    def _queue_warning(self, message: str, names: Collection[str]) -> None:
        if new := [name for name in dict.fromkeys(names) if name not in self.named]:
            self.named.update(new)
            more = f" and {len(new) - _SHOWN} more" if len(new) > _SHOWN else ""
            self._pending.append(message.format(", ".join(new[:_SHOWN]) + more))

    def warn_of_edits(self, paths: Collection[str]) -> None:
        """Queue a warning that the user wrote these tensors through `.data` between steps."""
        self._queue_warning(
            "{} changed between steps through .data, which leaves no trace, so the other devices may have missed it "
            "until now. Call step.refresh() after such a write, or make it under torch.no_grad() without .data.",
            sorted(paths),
        )

    def warn(self) -> None:
        """Issue the queued warnings. Call it once the replicas are alike again, as one may be raised as an error."""
        while self._pending:
            warnings.warn(self._pending.pop(0), ReplicaWarning, stacklevel=2)


def _is_float(leaves: list[Any]) -> bool:
    return any(isinstance(leaf, float) or getattr(leaf, "rounding", 0) for leaf in leaves)


def _differ_in_rows_alone(digests: list[list[Any]], shares: list[int]) -> bool:
    """Whether the replicas' numbers differ, and only where each has its own count of rows."""
    flat = [[x for leaf in own for x in (leaf if isinstance(leaf, torch.Size) else [leaf])] for own in digests]
    differing = [column for column in zip(*flat, strict=False) if not agree(list(column[1:]), list(column[:-1]), True)]
    return len(set(map(len, flat))) == 1 and bool(differing) and all(agree(list(c), shares, True) for c in differing)


def unpooled_statistics(state: ModuleState, batchnorm: str) -> set[str]:
    """The running statistics of BatchNorm layers that the policy does not take over. They follow the first replica."""

    def left_alone(module: Any) -> bool:
        if isinstance(module, torch.jit.ScriptModule):
            return "BatchNorm" in module.original_name
        return batchnorm == DEVICE0 and isinstance(module, BatchNorm)

    layers = [path for path, module in state.objects.items() if left_alone(module)]
    names = "running_mean", "running_var", "num_batches_tracked"
    return {f"{path}.{name}" for path in layers for name in names} & state.tensors.keys()
