"""From a run's settings and parts to the `Setup` of its strategy."""

import logging
from functools import partial
from typing import Any

from balanced.base_strategy import Setup
from balanced.comm.world import World
from balanced.memory.recompute import Recomputation
from balanced.optim.update import Update
from balanced.replication.sync_batchnorm.layers import DEVICE0, norm_layers, normalises, scripted_norm
from balanced.training.build import Parts
from balanced.training.chunking import chunked_task, say_if_logits_stay_whole
from balanced.training.graphs import wants_graphs
from balanced.training.layout import Layout
from balanced.training.task_wrappers import FixedStatistics, compiled, keeping_outputs, mean_of_means
from balanced.training.whole_set import metric_inputs
from balanced.utils import pytree
from balanced.whole_batch.loss import WholeBatchLoss, around_forward, compile_forward

log = logging.getLogger("balanced")
_EDIT_NOTHING = "torch.optim.lr_scheduler.", "balanced.optim.schedules."


def _edits_nothing(node: Any) -> bool:
    """Whether a scheduler is made of torch's classes and ours alone. A user's own may freeze or edit weights."""
    parts = pytree.children(node)
    return str(parts.get("_target_", _EDIT_NOTHING[0])).startswith(_EDIT_NOTHING) and all(
        map(_edits_nothing, parts.values())
    )


def make_setup(parts: Parts, layout: Layout, world: World) -> Setup:
    """The strategy's `Setup`, with a warning for each setting that cannot hold for this model."""
    parallel, trainer = parts.config.parallel, parts.config.trainer
    split, capabilities = sum(share > 0 for share in layout.split) > 1, layout.capabilities
    overridden = parallel.batchnorm != DEVICE0 and normalises(parts.model)
    if overridden and split and (why := capabilities.ignores.get("batchnorm")):
        log.warning("parallel=%s cannot honour parallel.batchnorm=%s: %s.", layout.strategy, parallel.batchnorm, why)
    if split and (limit := scripted_norm(parts.model)):
        log.warning("%s", limit)
    task = chunked_task(parts, layout)
    say_if_logits_stay_whole(parts, layout)
    if parallel.reduction == "mean_of_means" and capabilities.honours("reduction"):
        if isinstance(task, WholeBatchLoss):
            log.warning("A WholeBatchLoss cannot honour parallel.reduction=%s: it is taken once.", parallel.reduction)
        else:
            task = mean_of_means(task)
    if trainer.compile and not capabilities.gathers_outputs:
        if overridden and capabilities.overrides_batchnorm(len(layout.devices)):
            log.warning(
                "trainer.compile=true may gain nothing: parallel=%s cuts the compiled code at each BatchNorm layer.",
                layout.strategy,
            )
        replicas = len(layout.own_devices(world))
        task = compile_forward(task, partial(compiled, fixed_shapes=parts.graph_safe, replicas=replicas))
    recomputation = Recomputation(parts.model, parallel.recompute, len(layout.devices), world, "parallel.recompute")
    task = around_forward(task, recomputation.around)
    if norm_layers(list(parts.model.modules())):
        task = around_forward(task, FixedStatistics)
    if parts.metrics.names:
        task = keeping_outputs(task, partial(metric_inputs, parts.task))
    return Setup(
        parts.model,
        task,
        parts.make_optimizer,
        layout.devices,
        layout.splitter,
        Update(trainer.precision, trainer.clip_norm),
        world,
        parallel.batchnorm,
        wants_graphs(parts, layout),
        None if parallel.shard_optimizer == "auto" else bool(parallel.shard_optimizer),
        parallel.recover,
        left_alone=not parts.callbacks and _edits_nothing(parts.config.scheduler),
        recomputation=recomputation,
    )
