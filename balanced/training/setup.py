"""Putting one rank's run together, from the configuration and any checkpoint."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from balanced.base_strategy import Setup, Strategy
from balanced.comm.world import World
from balanced.core.devices import hardware_name
from balanced.launch.link_test import check_links
from balanced.memory.meters import make_meter
from balanced.optim.update import Update
from balanced.replication.sync_batchnorm.layers import DEVICE0, norm_layers, normalises, scripted_norm
from balanced.strategies import BUILDERS
from balanced.training.build import Parts, build_parts
from balanced.training.checkpoint import files as checkpoints
from balanced.training.checkpoint.state import Progress, check_fits, fingerprints, restore
from balanced.training.config import Config
from balanced.training.layout import Layout
from balanced.training.planning import one_device_speed, planned
from balanced.training.preflight import check_task, compare_ranks
from balanced.training.task_wrappers import FixedStatistics, compiled, mean_of_means
from balanced.training.throughput import RunMeters
from balanced.training.trainer import Trainer
from balanced.utils import pytree, torch_internals
from balanced.utils.errors import SettingError

log = logging.getLogger("balanced")
_TORCHS = "torch.optim.lr_scheduler."


def _only_torchs(node: Any) -> bool:
    """Whether a scheduler is made of torch's classes alone. A user's own may freeze or edit weights."""
    parts = pytree.children(node)
    return str(parts.get("_target_", _TORCHS)).startswith(_TORCHS) and all(map(_only_torchs, parts.values()))


def wants_graphs(parts: Parts, layout: Layout) -> bool:
    """Whether the run asks for CUDA graphs and has a GPU."""
    setting = parts.config.parallel.graphs
    wanted = parts.graph_safe if setting == "auto" else bool(setting)
    return wanted and any(device.type == "cuda" for device in layout.devices)


def make_setup(parts: Parts, layout: Layout, world: World) -> Setup:
    """The strategy's `Setup`, with a warning for each setting that cannot hold for this model."""
    parallel, trainer = parts.config.parallel, parts.config.trainer
    split, capabilities = sum(share > 0 for share in layout.split) > 1, layout.capabilities
    overridden = parallel.batchnorm != DEVICE0 and normalises(parts.model)
    if overridden and split and (why := capabilities.ignores.get("batchnorm")):
        log.warning("parallel=%s cannot honour parallel.batchnorm=%s: %s.", layout.strategy, parallel.batchnorm, why)
    if split and (limit := scripted_norm(parts.model)):
        log.warning("%s", limit)
    task = parts.task
    if parallel.reduction == "mean_of_means" and capabilities.honours("reduction"):
        task = mean_of_means(task)
    if trainer.compile and not capabilities.gathers_outputs:
        if overridden and capabilities.overrides_batchnorm(len(layout.devices)):
            log.warning(
                "trainer.compile=true may gain nothing: parallel=%s cuts the compiled code at each BatchNorm layer.",
                layout.strategy,
            )
        task = compiled(task, fixed_shapes=parts.graph_safe, replicas=len(layout.own_devices(world)))
    if norm_layers(list(parts.model.modules())):
        task = FixedStatistics(task)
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
        left_alone=_only_torchs(parts.config.scheduler),
    )


def _resume(parts: Parts, world: World, folder: Path) -> tuple[dict[str, Any] | None, Progress]:
    """The checkpoint to go on from, if any, and its progress. The model gets its weights."""
    state, asked = None, parts.config.resume is not None
    if asked and (found := checkpoints.newest(folder)):
        check_fits(*found, parts)
        parts.model.load_state_dict((state := found[1])["model"])
    elif asked:
        log.warning("%s has no checkpoint yet: starting it from the beginning.", folder)
    progress = Progress(**state["progress"]) if state else Progress()
    if len(set(world.gather(progress.step))) > 1:
        raise SettingError(f"resume={folder} is not the same on every machine: put it on a shared file system.")
    if state:
        best = world.gather(checkpoints.best_loss(folder) if world.rank == 0 else None)[0]
        if best is None and progress.best_loss is not None:
            log.warning("%s is missing or damaged: the next evaluation will write a new one.", checkpoints.BEST)
        progress.best_loss = best
    if world.rank == 0:
        progress.fingerprints = fingerprints(parts)
    return state, progress


def _settled(parts: Parts, layout: Layout, setup: Setup, progress: Progress) -> tuple[Layout, Progress]:
    """A resumed run keeps its plan while the settings are the same. Any other is planned, if that was asked for."""
    asked = f"{layout.strategy} {list(map(str, layout.devices))} {layout.splitter} {layout.auto} {layout.limits}"
    if progress.layout == asked:
        splitter = replace(layout.splitter, split=tuple(progress.split)) if layout.auto else layout.splitter
        if progress.accumulate > splitter.accumulate:
            splitter = replace(splitter, accumulate=progress.accumulate, fitted=progress.fitted or layout.batch_size)
        return replace(layout, splitter=splitter, auto=False, predicted=progress.predicted), progress
    if layout.auto or layout.limits:
        layout = planned(parts, layout, setup)
    return layout, replace(
        progress,
        layout=asked,
        split=layout.split,
        accumulate=layout.splitter.accumulate,
        room=layout.state_split,
        predicted=layout.predicted,
        peaks=[],
        samples_per_s=None,
    )


@contextmanager
def prepared(config: Config, layout: Layout, world: World, folder: Path) -> Iterator[Trainer]:
    """One rank's `Trainer`, ready to fit. Nothing is written, so a run that is refused leaves its folder as it was."""
    parts = build_parts(config)
    if config.trainer.check:
        compare_ranks(parts, world)
    state, progress = _resume(parts, world, folder)
    setup = make_setup(parts, layout, world)
    layout, progress = _settled(parts, layout, setup, progress)
    setup = replace(setup, splitter=layout.splitter, state_split=progress.room)
    check_links(layout.devices, world)
    # Virtual devices are known to be no faster, and under a limit the whole batch may not be tried on one.
    comparable = len(layout.devices) > 1 and layout.devices[0].type == "cuda" and not (layout.virtual or layout.limits)
    alone = one_device_speed(parts, layout) if comparable and world.rank == 0 else None

    if config.trainer.check:  # after profiling, which expects the model on the host
        if world.rank == 0:
            check_task(parts, layout, setup.update)
        world.gather(None)  # or the others would wait in a collective that the watchdog cannot see

    if torch.cuda.is_initialized():
        gc.collect()
    torch_internals.clear_blas_workspaces()  # those of an earlier run in this process would count as this one's
    devices, built = layout.own_devices(world), list[Strategy]()
    resident = [*parts.model.parameters(), *parts.model.buffers()]
    meter = make_meter(devices, lambda: built[0].streams, resident, allocator=layout.on_gpus)
    del resident
    with meter.watch():
        built.append(strategy := BUILDERS[layout.strategy](setup))
        scheduler = parts.make_scheduler(strategy.optimizer)
        if state:
            restore(state, parts, strategy.optimizer, scheduler, setup.update)
    del state
    meters = RunMeters(meter, devices, world, separate=layout.on_gpus and not layout.virtual)
    meters.peaks = progress.peaks
    facts = {
        "hardware": [name for names in world.gather([hardware_name(d) for d in devices]) for name in names],
        "train_samples": len(parts.train),
        "graphs": setup.graphs and layout.capabilities.honours("graphs"),
        **({"one_device_samples_per_s": alone} if alone else {}),
        "torch": str(torch.__version__),
    }
    try:
        yield Trainer(parts, layout, strategy, scheduler, setup.update, meters, world, folder, progress, facts)
    finally:
        strategy.close()
