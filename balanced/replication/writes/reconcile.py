"""Copying what one replica holds to others in the same process."""

from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor, nn

from balanced.comm.copy import copies, copy_into
from balanced.core.devices import DeviceStream, barrier
from balanced.replication.module_state import Entry, ModuleState
from balanced.replication.per_share import PerShare, plain
from balanced.replication.replicate import Move, Translator
from balanced.replication.writes.tracker import Watch, Writes


@torch.no_grad()
def copy_tensors(
    paths: Iterable[str], source: ModuleState, target: ModuleState, start: DeviceStream, end: DeviceStream
) -> None:
    """Give `target`'s tensors at `paths` the values of `source`'s. Call it between barriers."""
    new, old = [], []
    for path in paths:
        value, held = source.watched.get(path), target.watched.get(path)
        if value is None or held is None or value is held:
            continue
        refrozen = held.requires_grad != value.requires_grad
        if refrozen and isinstance(value, nn.Parameter) and value.is_leaf and held.is_leaf:
            held.requires_grad_(value.requires_grad)
        alike = held.shape == value.shape and held.dtype is value.dtype and held.layout is value.layout is torch.strided
        if alike and value.device == start.device and 0 not in held.stride():
            new.append(value)
            old.append(held.data)  # a graph that has yet to run backward may have saved it
        else:
            with end.scope():
                write_tensor(held, mover(start, end)(value))
    with end.scope():
        copy_into(old, new, start, end)


def write_tensor(held: Tensor, values: Tensor) -> None:
    """Give `held` these values, which it may keep. In place if possible, as graphs and optimizers hold its memory."""
    if (held.shape, held.dtype) != (values.shape, values.dtype) or held.layout != torch.strided:
        held.data = values.detach()
    else:
        distinct = tuple(slice(None if stride else 1) for stride in held.stride())  # `expand` repeats its values
        held.data[distinct].copy_(values[distinct])


def copy_entries(
    entries: Collection[Entry],
    source: ModuleState,
    target: ModuleState,
    move: Move,
    wrap: Callable[[Entry, Tensor], Tensor] = lambda entry, tensor: tensor,
) -> None:
    """Give `target` the attributes and contents that `source` has now. Both are snapshots from before the change."""
    known = {
        id(part): theirs[path]
        for own, theirs in zip(source.parts(), target.parts(), strict=True)
        for path, part in own.items()
        if path in theirs and isinstance(theirs[path], Tensor) == isinstance(part, Tensor)
    }
    current: list[Entry] = []
    translate = Translator(ModuleState(source.modules[0]), known, lambda tensor: wrap(current[-1], move(tensor)))
    values = {}
    for entry in entries:
        current.append(entry)
        value = values[entry, "read"] = source.read(entry)  # kept, so that no other value gets its id
        values[entry, "new"] = translate.contents(value) if entry[1] is None else translate(value)
    for entry in entries:
        target.write(entry, values[entry, "new"])


def mover(start: DeviceStream, end: DeviceStream) -> Move:
    """For `copy_entries`: a detached copy on `end`, unless the tensor was on neither device."""

    def move(tensor: Tensor) -> Tensor:
        values = plain(tensor).detach()
        new = copies([values], start, end)[0] if values.device == start.device else values.clone()
        return nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new

    return move


def mark_per_share(writes: Writes, state: ModuleState, entries: Collection[Entry], named: set[str]) -> None:
    """Let the tensors that a replica's own pass left in `entries` warn when they are used."""
    if wrapped := [entry for entry in entries if entry in writes.per_share]:
        copy_entries(wrapped, state, state, lambda t: t, lambda entry, t: PerShare.of(t, state.name(entry), named))


def follow(
    writes: Writes,
    lead: Watch,
    others: Sequence[Watch],
    named: set[str],
    mover: Callable[[DeviceStream, DeviceStream], Move] = mover,
) -> None:
    """Carry out `writes` on the `others`, and make the tensors that hold one share's values `PerShare`."""
    streams = [watch.stream for watch in (lead, *others)]
    barrier(streams)

    def wrap(entry: Entry, tensor: Tensor) -> Tensor:
        return PerShare.of(tensor, lead.state.name(entry), named) if entry in writes.per_share else tensor

    for watch in others:
        copy_tensors(writes.tensors, lead.state, watch.state, lead.stream, watch.stream)
        own = writes.own if watch.rows else set()
        if entries := [entry for entry in writes.entries if entry not in own]:
            copy_entries(entries, lead.state, watch.state, mover(lead.stream, watch.stream), wrap)
        mark_per_share(writes, watch.state, own, named)
    mark_per_share(writes, lead.state, writes.entries, named)
    barrier(streams)
