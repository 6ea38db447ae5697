"""BatchNorm across ranks. torch's SyncBatchNorm takes neither the CPU nor an idle rank."""

from collections.abc import Hashable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from balanced.replication.parallel_apply import DIFFERENT_PATHS
from balanced.replication.sync_batchnorm.functional import Reduce
from balanced.replication.sync_batchnorm.layers import Call, PassMoments, aligned, update_running
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat
from balanced.utils.torch_internals import BatchNorm


def _all_gather(tensor: Tensor) -> Tensor:
    everyone = tensor.new_empty(dist.get_world_size(), *tensor.shape)
    with heartbeat.wait():
        dist.all_gather(list(everyone.unbind()), tensor.contiguous())
    return everyone


class RankSync:
    """All messages have one size, so a rank with nothing to say can attend without knowing the layer."""

    def __init__(self, layers: Sequence[BatchNorm], device: torch.device) -> None:
        width = 1 + 3 * max(layer.num_features for layer in layers)
        self._silence = torch.zeros(width, dtype=torch.float64, device=device)
        self._keys: list[Tensor] = []

    def exchange(self, key: Hashable, tensor: Tensor, reduce: Reduce) -> Tensor:
        assert isinstance(key, int)
        message = self._silence.clone()
        message[:1].fill_(key + 0.5)  # never zero, which is silence
        message[1 : 1 + tensor.numel()] = tensor.flatten()
        everyone = _all_gather(message)
        self._keys.append(everyone[:, 0])
        return reduce(everyone[:, 1 : 1 + tensor.numel()].unflatten(1, tensor.shape)).to(tensor.dtype)

    def attend_until_all_leave(self) -> None:
        """Every rank calls this after each micro-batch, whether it ran, was idle or failed."""
        with heartbeat.wait():
            while (keys := _all_gather(self._silence)[:, 0]).any():
                self._keys.append(keys)
            rounds = torch.stack(self._keys).tolist() if self._keys else []
        self._keys.clear()
        if any(len(set(keys) - {0}) > 1 for keys in rounds):
            raise RunError(DIFFERENT_PATHS.format(""))


@torch.no_grad()
def pool_statistics(
    layers: Sequence[BatchNorm], noted: Sequence[PassMoments], calls_by_rank: Sequence[Sequence[Sequence[Call]]]
) -> None:
    """Update the running statistics from all ranks' moments. `noted` has an entry per micro-batch."""
    for own, *by_rank in zip(noted, *calls_by_rank, strict=True):
        if calls := sorted(set().union(*by_rank)):
            update_running(layers, calls, _all_gather(aligned(own, calls, layers)))
