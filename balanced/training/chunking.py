"""`trainer.chunked_loss`: a run's task with the chunked loss, and what is said where the logits stay whole."""

import logging

from balanced.core.metrics import LossFn
from balanced.memory.chunked_loss.heads import chunked, wide_heads
from balanced.training.build import Parts
from balanced.training.layout import Layout
from balanced.whole_batch.loss import WholeBatchLoss

log = logging.getLogger("balanced")


def _compiles(parts: Parts, layout: Layout) -> bool:
    return parts.config.trainer.compile and not layout.capabilities.gathers_outputs


def chunked_task(parts: Parts, layout: Layout) -> LossFn:
    """The task as the strategy runs it and the planner measures it. Evaluation is never compiled."""
    return chunked(parts.task, parts.config.trainer.chunked_loss, in_training=not _compiles(parts, layout))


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
