"""A graph's pool keeps its memory after the passes. The optimizer's step cannot be redone, and must fit beside it."""

import torch

from balanced.engine.sharded_optimizer import ShardedOptimizer
from balanced.memory.budget import available
from balanced.memory.optimizer_cost import measure_state
from balanced.utils.units import format_bytes

_SEGMENTS = 22 * 2**20  # the least that the allocator takes for a stream's small tensors, and for its larger ones
_AMPLE = 6  # times the weights: no need to measure the optimizer


def _spare(device: torch.device) -> int:
    return available(device) - torch.cuda.memory_reserved(device)


def check_headroom(optimizer: ShardedOptimizer, device: torch.device) -> None:
    """Raise OutOfMemoryError if the step would not fit, while the passes can still be redone in smaller parts."""
    sync = optimizer.grad_sync
    owned = [pieces for r, pieces in zip(sync.replicas, sync.owned, strict=True) if r.stream.device == device]
    weights = sum(piece.tensor.nbytes for pieces in owned for piece in pieces if piece.tensor.requires_grad)
    cuda_streams = 3 if sync.sender.staging else 1
    needed: float = (cuda_streams * _SEGMENTS + sync.sender.staging) * len(owned)
    if _spare(device) >= needed + _AMPLE * weights:
        return
    if weights:
        cost = measure_state(optimizer.template)
        state = cost.total * weights / sum(cost.sizes)
        needed += (0 if optimizer.has_state() else state) + cost.scratch * state + cost.spike
    torch.cuda.empty_cache()
    if _spare(device) < needed:
        raise torch.OutOfMemoryError(f"The graphs leave the optimizer less than {format_bytes(needed)} on {device}.")
