"""`trainer.chunked_loss`: a run's task with the chunked loss, and what is said where the logits stay whole."""

import logging
from typing import Any

import torch
from torch import nn

from balanced.core.metrics import LossFn
from balanced.memory.chunked_loss.chunks import one_chunk
from balanced.memory.chunked_loss.heads import chunked, wide_heads
from balanced.training.build import Parts
from balanced.training.layout import Layout
from balanced.training.tasks import Classification
from balanced.whole_batch.loss import WholeBatchLoss

log = logging.getLogger("balanced")


def _compiles(parts: Parts, layout: Layout) -> bool:
    return parts.config.trainer.compile and not layout.capabilities.gathers_outputs


def chunked_task(parts: Parts, layout: Layout) -> LossFn:
    """The task as the strategy runs it. Evaluation is never compiled."""
    return chunked(parts.task, parts.config.trainer.chunked_loss, in_training=not _compiles(parts, layout))


def planned_task(parts: Parts, layout: Layout) -> LossFn:
    """The task as the planner measures it, which is never compiled."""
    task = chunked_task(parts, layout)
    # Beside a CPU, the steps that a meter watches run uncompiled.
    if not (_compiles(parts, layout) and layout.on_gpus and isinstance(parts.task, Classification)):
        return task

    def as_if_compiled(model: nn.Module, shard: Any) -> tuple[Any, ...]:
        """The compiler fuses this task's loss into one tensor of logits, where torch's own holds three."""
        if not torch.is_grad_enabled():
            return task(model, shard)
        with one_chunk(full=False):
            return parts.task(model, shard)

    return as_if_compiled


def say_if_logits_stay_whole(parts: Parts, layout: Layout) -> None:
    """Name the setting that keeps a wide last layer from being chunked."""
    if not parts.config.trainer.chunked_loss or getattr(parts.task, "sliced", True) is False:
        return
    last = next((layer for layer in reversed(list(parts.model.modules())) if hasattr(layer, "in_features")), None)
    if isinstance(parts.task, WholeBatchLoss) or last not in wide_heads(parts.model):
        return
    if _compiles(parts, layout):
        log.info("trainer.compile=true holds all logits of a micro-batch: the chunked loss runs only in evaluation.")
    elif layout.capabilities.gathers_outputs and len(layout.devices) > 1:
        log.info("parallel=%s gathers all logits on device 0: the loss is not taken in chunks.", layout.strategy)
