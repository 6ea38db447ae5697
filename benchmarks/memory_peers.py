"""torch's own engines, as an expert would set them up by hand. Each function trains one rank for a few steps."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from balanced.strategies.fsdp.coordinator import Collective, all_gather, reduce_scatter

STEPS = 2  # the second has the optimizer's state
_CHUNK = 256  # rows of logits


class _OwnLoss(nn.Module):
    """The model, taking its own loss."""

    def __init__(self, lm: Any) -> None:
        super().__init__()
        self.lm = lm

    def forward(self, ids: Tensor) -> Any:
        return self.lm(input_ids=ids, labels=ids).loss


class _ChunkedLoss(_OwnLoss):
    """The output layer and the loss, in chunks that are recomputed."""

    def forward(self, ids: Tensor) -> Any:
        hidden, targets = self.lm.model(ids).last_hidden_state[:, :-1].flatten(0, 1), ids[:, 1:].flatten()

        def loss(hidden: Tensor, targets: Tensor) -> Tensor:
            return F.cross_entropy(self.lm.lm_head(hidden).float(), targets, reduction="sum")

        chunks = zip(hidden.split(_CHUNK), targets.split(_CHUNK), strict=True)
        return sum(checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks) / len(targets)


def _train(net: nn.Module, ids: Tensor, autocast: bool) -> None:
    optimizer = torch.optim.AdamW(net.parameters(), 2e-5, fused=ids.is_cuda or None)
    for _ in range(STEPS):
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast):
            loss = net(ids)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def ddp(lm: nn.Module, ids: Tensor) -> None:
    """DistributedDataParallel under autocast."""
    _train(DistributedDataParallel(_OwnLoss(lm).to(ids.device), gradient_as_bucket_view=True), ids, autocast=True)


def _sharded(net: _OwnLoss, ids: Tensor) -> None:
    mesh = DeviceMesh.from_group(dist.group.WORLD, ids.device.type)  # type: ignore[arg-type]
    unit: Any
    for unit in (*net.lm.model.layers, net):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
        if dist.get_backend() == "gloo":  # which would hold copies on the GPU that NCCL does not
            unit.set_custom_all_gather(Collective(all_gather))
            unit.set_custom_reduce_scatter(Collective(reduce_scatter))
    _train(net, ids, autocast=False)


def fsdp2(lm: nn.Module, ids: Tensor) -> None:
    """`fully_shard` on each layer and on the model, in bf16."""
    _sharded(_OwnLoss(lm), ids)


def fsdp2_tuned(lm: Any, ids: Tensor) -> None:
    """`fsdp2`, with activation checkpointing and a chunked loss."""
    for layer in lm.model.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    _sharded(_ChunkedLoss(lm), ids)


PEERS: dict[str, Callable[[Any, Tensor], None]] = {"DDP": ddp, "FSDP2": fsdp2, "FSDP2_tuned": fsdp2_tuned}
