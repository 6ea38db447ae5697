"""BatchNorm across ranks. torch's SyncBatchNorm takes neither the CPU nor an idle rank."""

from collections.abc import Hashable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from balanced.comm.collectives import Reduce
from balanced.replication.rendezvous import DIFFERENT_PATHS
from balanced.replication.sync_batchnorm.layers import Call, PassMoments
from balanced.replication.sync_batchnorm.running_stats import aligned, update_running
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat
from balanced.utils.torch_internals import BatchNorm


def _all_gather(tensor: Tensor) -> Tensor:
    gathered = tensor.new_empty(dist.get_world_size(), *tensor.shape)
    with heartbeat.wait():
        dist.all_gather(list(gathered.unbind()), tensor.contiguous())
    return gathered


class RankSync:
    """All-gathers BatchNorm's sums. All messages have one size, so an idle rank can take part in any layer's."""

    def __init__(self, layers: Sequence[BatchNorm], device: torch.device) -> None:
        width = 1 + 3 * max(layer.num_features for layer in layers)
        self._idle = torch.zeros(width, dtype=torch.float64, device=device)
        self._keys: list[Tensor] = []

    def exchange(self, key: Hashable, tensor: Tensor, reduce: Reduce) -> Tensor:
        """`reduce` of every rank's `tensor`. `key` says which call of which layer this rank is in."""
        assert isinstance(key, int)
        message = self._idle.clone()
        message[:1].fill_(key + 0.5)  # never zero, which stands for an idle rank
        message[1 : 1 + tensor.numel()] = tensor.flatten()
        gathered = _all_gather(message)
        self._keys.append(gathered[:, 0])
        return reduce(gathered[:, 1 : 1 + tensor.numel()].unflatten(1, tensor.shape)).to(tensor.dtype)

    def join(self) -> None:
        """Answer the others' all-gathers until all are done. Every rank calls it after each micro-batch, run or not."""
        with heartbeat.wait():
            while (keys := _all_gather(self._idle)[:, 0]).any():
                self._keys.append(keys)
        self.check_paths()

    def answer(self) -> None:
        """Take part in one all-gather that the others are known to make, with no rows."""
        self._keys.append(_all_gather(self._idle)[:, 0])

    def check_paths(self) -> None:
        """Raise if the ranks were in different layers at any all-gather since the last check."""
        with heartbeat.wait():
            rounds = torch.stack(self._keys).tolist() if self._keys else []
        self._keys.clear()
        if any(len(set(keys) - {0}) > 1 for keys in rounds):
            raise RunError(DIFFERENT_PATHS.format(""))


@torch.no_grad()
def pool_statistics(
    layers: Sequence[BatchNorm], moments: Sequence[PassMoments], calls_by_rank: Sequence[Sequence[Sequence[Call]]]
) -> None:
    """Update the running statistics from all ranks' moments. `moments` has an entry per micro-batch."""
    for own, *by_rank in zip(moments, *calls_by_rank, strict=True):
        if calls := sorted(set().union(*by_rank)):
            update_running(layers, calls, _all_gather(aligned(own, calls, layers)))
