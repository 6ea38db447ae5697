"""Keeping the ranks' models alike when the forward pass writes to them."""

import io
import logging
import pickle
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from balanced.comm.world import World
from balanced.core.devices import DeviceStream
from balanced.core.metrics import LossFn
from balanced.replication.module_state import Entry, ModuleState
from balanced.replication.per_share import plain
from balanced.replication.writes.checksum import Checksum
from balanced.replication.writes.reconcile import mark_per_share, write_tensor
from balanced.replication.writes.tracker import Watch, Writes, WriteTracker
from balanced.utils.heartbeat import heartbeat

log = logging.getLogger("balanced")


class RankCoherence:
    """Compares the ranks after a step that wrote to any of their models, or that is audited."""

    def __init__(
        self,
        module: nn.Module,
        loss_fn: LossFn,
        stream: DeviceStream,
        world: World,
        batchnorm: str,
        sharded: Collection[Tensor] = (),
    ) -> None:
        self._state, self._stream, self._world = ModuleState(module), stream, world
        self._tracker, self._rows = WriteTracker(), 0
        self._tracker.track(self._state, batchnorm, loss_fn)
        self._sharded = set(map(id, sharded))  # weights of which each rank holds its own rows
        self._tracker.exempt |= self._sharded_paths()
        self._before: dict[str, Checksum] | None = None
        self._audited = True  # since the last optimizer step

    def begin_step(self, rows: int) -> None:
        """Start watching the model for writes, before this rank's passes over `rows`."""
        self._watch = Watch(self._state, self._stream, rows)
        self._before = self._watch.checksums() if self._world.size > 1 and self._tracker.begin_step(None) else None
        self._rows, self._audited = rows, False

    def watch(self, rows: int) -> None:
        """Start watching anew within a step, for passes in which this rank has `rows`."""
        self._watch = Watch(self._state, self._stream, rows)

    def wrote(self) -> bool:
        """Whether this rank's passes wrote to the model."""
        return self._world.size > 1 and self._watch.look()

    def reconcile(self, any_wrote: bool, passes: int, lead_of_statistics: int) -> None:
        """Make the ranks' models alike again. Every rank must call it, before the optimizer's step."""
        if self._world.size > 1:
            self._broadcast(sorted(self._tracker.unpooled), lead_of_statistics)
        self.copy_writes(any_wrote, passes)

    def copy_writes(self, any_wrote: bool, passes: int) -> None:
        """Give all ranks what the watched passes wrote. Every rank must call it."""
        if any_wrote or self._before is not None:
            self._compare(self._watch, passes)
        elif self._watch.outdated:
            self._state = ModuleState(self._state.modules[0])

    def audit(self) -> None:
        """Compare the ranks, so that none is evaluated or saved with a model that differs. Every rank must call it."""
        if self._world.size > 1 and not self._audited:
            self._before, self._audited = {}, True
            self._compare(Watch(self._state, self._stream, self._rows), 1)

    def follow_rank0(self) -> None:
        """Give every rank the weights and buffers of rank 0, after edits between steps. Every rank must call it."""
        if not self._state.unchanged():
            self._state = ModuleState(self._state.modules[0])
        if self._world.size > 1:
            self._tracker.exempt |= (sharded := self._sharded_paths())
            self._broadcast(sorted(self._state.saved & self._state.watched.keys() - sharded), 0)

    def _sharded_paths(self) -> set[str]:
        return {path for path, tensor in self._state.tensors.items() if id(tensor) in self._sharded}

    def _compare(self, watch: Watch, passes: int) -> None:
        world, tracker = self._world, self._tracker
        writes = tracker.compare([watch], self._before, lambda own: world.gather(own[0]), passes)
        self._broadcast(writes.tensors, writes.lead)
        if writes.entries:
            self._follow(writes, watch)
        if writes.entries or watch.outdated:
            self._state = ModuleState(self._state.modules[0])
        tracker.warn()

    @torch.no_grad()
    def _broadcast(self, paths: Collection[str], lead: int) -> None:
        """Tensors that have another form on some rank travel through the host."""
        if not paths:
            return
        own = {path: tensor for path in paths if (tensor := self._state.watched.get(path)) is not None}
        forms = {p: (t.shape, t.dtype) for p, t in own.items() if t.device == self._stream.device and _is_dense(t)}
        ranks = self._world.gather(forms)
        alike = [path for path, form in ranks[lead].items() if all(each.get(path) == form for each in ranks)]
        with heartbeat.wait():
            for path in alike:
                dist.broadcast(own[path].data.reshape(-1).view(torch.uint8), lead)
        if len(alike) < len(paths):
            rest = {p: t.detach().cpu() for p, t in own.items() if p not in alike and self._world.rank == lead}
            for path, values in self._world.gather(rest)[lead].items():
                if path in own and self._world.rank != lead:
                    write_tensor(own[path], values.to(own[path].device))

    def _follow(self, writes: Writes, watch: Watch) -> None:
        """What cannot be pickled, such as a new hook, is left to each rank's own pass, with all that came with it."""
        state, is_lead, sent = self._state, self._world.rank == writes.lead, None
        if is_lead:
            try:
                sent = _Sender(state).dumps({entry: state.read(entry) for entry in writes.entries})
            except (pickle.PicklingError, AttributeError, TypeError, RuntimeError):
                log.debug("What the forward pass wrote cannot be sent to the other ranks", exc_info=True)
        if (sent := self._world.gather(sent)[writes.lead]) is not None and not is_lead:
            values: dict[Entry, Any] = _Receiver(sent, state, self._stream.device).load()
            for entry, value in values.items():
                if not (watch.rows and entry in writes.own):
                    state.write(entry, value)
        mark_per_share(writes, state, writes.entries, self._tracker.named)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.is_contiguous()


class _Sender(pickle.Pickler):
    """Pickles parts of the model as their paths, and new tensors from the host."""

    def __init__(self, state: ModuleState) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file)
        self._device = next(iter(state.tensors.values())).device
        self._paths = {id(part): (kind, path) for kind, own in enumerate(state.parts()) for path, part in own.items()}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self._paths:
            flag = value.requires_grad if isinstance(value, nn.Parameter) else None
            return pickle.dumps(plain(value).detach().to("cpu", copy=True)), value.device == self._device, flag
        return self._paths.get(id(value))

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()


class _Receiver(pickle.Unpickler):
    """Unpickles what `_Sender` wrote, with this rank's own parts of the model."""

    def __init__(self, sent: bytes, state: ModuleState, device: torch.device) -> None:
        super().__init__(io.BytesIO(sent))
        self._state, self._device = state, device

    def persistent_load(self, reference: Any) -> Any:
        if len(reference) == 2:
            return self._state.parts()[reference[0]].get(reference[1])
        values, on_device, requires_grad = reference
        tensor = pickle.loads(values).to(self._device if on_device else "cpu")
        return tensor if requires_grad is None else nn.Parameter(tensor, requires_grad)
