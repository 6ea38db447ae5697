"""DataParallel's flow of data: copy the module, cut the batch, run the replicas and gather their outputs."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from balanced.comm.collectives import broadcast
from balanced.core.batch import cut
from balanced.core.devices import DeviceStream, active_stream, barrier, caller_stream, make_streams
from balanced.core.split import spans
from balanced.data_parallel.gather_outputs import OutputGatherer
from balanced.data_parallel.returned_losses import ReturnedLosses
from balanced.replication.module_state import ModuleState, adds_code
from balanced.replication.parallel_apply import ReplicaContext, ReplicaThreads
from balanced.replication.per_share import plain
from balanced.replication.replicate import Cloner, Move
from balanced.replication.sync_batchnorm.joint import JointBatchNorm
from balanced.replication.sync_batchnorm.layers import (
    BatchNormOverride,
    PassMoments,
    norm_layers,
    uses_batch_statistics,
)
from balanced.replication.sync_batchnorm.running_stats import pool_running
from balanced.replication.writes.checksum import Checksum
from balanced.replication.writes.reconcile import copy_tensors, follow, mover
from balanced.replication.writes.tracker import Watch, WriteTracker
from balanced.utils import pytree
from balanced.utils.errors import DeviceError
from balanced.whole_batch.features import Features, concatenate


class ScatterGather:
    """Runs a function on new replicas of a module, inside the caller's autograd graph, and gathers the outputs."""

    def __init__(self, devices: Sequence[torch.device], batchnorm: str, dim: int = 0, quorum: int = 2) -> None:
        """BatchNorm is synchronised from `quorum` replicas on. The profiler sets 1, to measure what that costs."""
        self._quorum = quorum
        self.streams = make_streams(devices, own_streams=False)
        self.threads = ReplicaThreads(devices)
        self._batchnorm, self._dim = batchnorm, dim
        self._nodes = count()
        self._master: ModuleState | None = None
        self._cloners: list[Cloner] = []
        self._tensors: list[Tensor] = []
        self._tracker, self._losses = WriteTracker(), ReturnedLosses()

    def _state_of(self, module: nn.Module) -> ModuleState:
        old = self._master
        if old is not None and old.modules[0] is module and old.unchanged():
            return old
        state = self._master = ModuleState(module)
        self._cloners = [Cloner(state, for_one_call=True) for _ in self.streams]
        self._tensors = [*module.parameters(), *module.buffers()]
        if old is None or old.modules[0] is not module or adds_code(old.changes()):
            self._tracker.track(state, self._batchnorm)
        return state

    def _streams_now(self) -> list[DeviceStream]:
        devices = [stream.device for stream in self.streams]
        return [x if x.device in devices[: x.index] else caller_stream(x.index, x.device) for x in self.streams]

    def __call__(
        self,
        function: Callable[[nn.Module, Any], Any],
        module: nn.Module,
        batch: Any,
        shares: Sequence[int],
        output_device: torch.device | None = None,
        output_dim: Any = None,
    ) -> Any:
        streams = self._streams_now()
        home, master = streams[0], self._state_of(module)
        modules = master.modules
        active = {stream: share for stream, share in zip(streams, shares, strict=True) if share}
        pooling = uses_batch_statistics(norm_layers(modules, self._batchnorm))
        sync = pooling and self._batchnorm == "sync" and len(active) >= self._quorum
        joint = JointBatchNorm(self._nodes)

        norms: dict[DeviceStream, BatchNormOverride] = {}

        def take_over(stream: DeviceStream, own: list[nn.Module]) -> None:
            if pooling:
                norms[stream] = BatchNormOverride(norm_layers(own), joint.at(stream) if sync else None, shares)
                norms[stream].install()

        barrier(streams)
        # Checkpointing may run a replica again during backward. So device 0 runs a clone too if its layers stay taken
        # over until then, or if the module is to get another replica's attributes.
        clone_home = pooling or max(active, key=active.__getitem__) is not home
        replicas = _replicate(master, self._tensors, home, list(active), clone_home, self._cloners, take_over)
        watches = [Watch(replicas[stream], stream, share) for stream, share in active.items()]
        audited = self._tracker.begin_step((torch.is_grad_enabled(), master.modes()))
        before = Watch(master, home, 0).checksums() if audited else None
        shards = {}
        for stream, rows in zip(streams, spans(shares), strict=True):
            if stream in active:
                with stream.scope():
                    shards[stream] = pytree.map_tensors(stream.load, cut(batch, rows, sum(shares), self._dim))

        def job(context: ReplicaContext) -> tuple[Any, PassMoments]:
            stream = context.stream
            joint.contexts[stream] = context
            output = function(replicas[stream].modules[0], shards.pop(stream))
            return output, norms[stream].take_moments() if pooling else PassMoments()

        outputs, moments = zip(*self.threads.run(job, active, sync=sync), strict=True)
        joint.running.clear()
        barrier(streams)
        self._keep_writes(watches, Watch(master, home, 0), before)
        seen = [(w.stream, norm_layers(w.state.modules), each) for w, each in zip(watches, moments, strict=True)]
        pool_running(norm_layers(modules), home, seen)

        if isinstance(batch, dict):
            self._losses.watch(module, batch.get("kwargs", {}), list(active.values()), outputs[0])
        device = output_device or home.device
        target = next((stream for stream in streams if stream.device == device), None) or caller_stream(-1, device)
        joined = OutputGatherer(list(active), list(active.values()), target, self._dim, batch).join(outputs, output_dim)
        barrier(streams)
        self._tracker.warn()
        return joined

    def features(
        self,
        extract: Callable[[nn.Module, Any, DeviceStream], Features],
        module: nn.Module,
        batch: Any,
        shares: Sequence[int],
    ) -> Features:
        """The features that `extract(replica, shard, stream)` gives for a `WholeBatchLoss`, on the first device."""
        found: dict[int, Features] = {}

        def keep(replica: nn.Module, shard: Any) -> None:
            stream = active_stream()
            assert stream is not None
            found[stream.index] = extract(replica, shard, stream)

        self(keep, module, batch, shares)
        streams = self._streams_now()
        whole = concatenate([found[index] for index in sorted(found)], streams[0])
        barrier(streams)
        return whole

    def _keep_writes(self, watches: list[Watch], master: Watch, before: dict[str, Checksum] | None) -> None:
        """Give the user's module what the forward pass wrote to the replicas."""
        tracker, first = self._tracker, watches[0]
        others = [] if first.state is master.state else [master]
        if others and tracker.unpooled:
            copy_tensors(tracker.unpooled, first.state, master.state, first.stream, master.stream)
        if sum(watch.look() for watch in watches) or before is not None:
            writes = tracker.compare([*watches, *others], before)
            follow(writes, watches[writes.lead], others, tracker.named, _keeping_gradients)


def _keeping_gradients(start: DeviceStream, end: DeviceStream) -> Move:
    """A differentiable `Move`: the caller may add an attribute that forward left, such as a penalty, to the loss."""

    def move(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return mover(start, end)(tensor)
        return plain(tensor).to(end.device if tensor.device == start.device else tensor.device)

    return move


def _replicate(
    master: ModuleState,
    tensors: list[Tensor],
    home: DeviceStream,
    streams: list[DeviceStream],
    clone_home: bool,
    cloners: list[Cloner],
    adapt: Callable[[DeviceStream, list[nn.Module]], None],
) -> dict[DeviceStream, ModuleState]:
    if where := next((t.device for t in tensors if t.device != home.device), None):
        raise DeviceError(
            f"The module must be on the first of device_ids, {home.device}, but has a tensor on {where}: "
            f"call .to('{home.device}') on it."
        )
    away = [stream for stream in streams if stream is not home]
    replicas = {}
    for stream, new in zip(away, broadcast(tensors, home, away), strict=True):
        with stream.scope():
            replicas[stream] = cloners[stream.index](tensors, new, home.device, stream.device, partial(adapt, stream))
    if home in streams:
        own = list(master.tensors.values())
        replicas[home] = cloners[0](own, own, home.device, home.device, partial(adapt, home)) if clone_home else master
    return replicas
