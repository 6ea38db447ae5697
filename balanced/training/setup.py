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
from balanced.strategies import BUILDERS
from balanced.training.build import Parts, build_parts
from balanced.training.callbacks.guarded import GuardedLogger
from balanced.training.checkpoint import files as checkpoints
from balanced.training.checkpoint.state import Progress, check_fits, fingerprints, restore
from balanced.training.checkpoint.weights import init_from
from balanced.training.config import Config
from balanced.training.graphs import report_graphs
from balanced.training.instantiate import build
from balanced.training.layout import Layout
from balanced.training.monitor import Monitor, warn_of_mode
from balanced.training.planning import one_device_speed, planned
from balanced.training.preflight import check_task, compare_ranks
from balanced.training.strategy_setup import make_setup
from balanced.training.throughput import RunMeters
from balanced.training.trainer import Trainer
from balanced.utils import torch_internals
from balanced.utils.errors import SettingError

log = logging.getLogger("balanced")
_EAGER = " eager"


def _resume(parts: Parts, world: World, folder: Path, sharded: bool) -> tuple[dict[str, Any] | None, Progress]:
    """The checkpoint to go on from, if any, and its progress. The model gets its weights, or those of `init_from`."""
    state, asked = None, parts.config.resume is not None
    if asked and (found := checkpoints.newest(folder, mmap=sharded)):
        check_fits(*found, parts)
        parts.model.load_state_dict((state := found[1])["model"], strict="frozen" not in found[1])
    elif asked:
        log.warning("%s has no checkpoint yet: starting it from the beginning.", folder)
    if state is None and parts.config.init_from is not None:
        init_from(parts.model, parts.config.init_from, parts.frozen.digests)
    progress = Progress(**state["progress"], recomputing=state.get("recomputing", [])) if state else Progress()
    if len(set(world.gather(progress.step))) > 1:
        raise SettingError(f"resume={folder} is not the same on every machine: put it on a shared file system.")
    if world.rank == 0:
        progress.fingerprints = fingerprints(parts)
    return state, progress


def _monitor(parts: Parts, world: World, folder: Path, progress: Progress) -> Monitor:
    """The run's monitor. In a resume, best.pt has the value to beat."""
    trainer = parts.config.trainer
    monitor = Monitor(trainer.monitored, trainer.mode)
    warn_of_mode(trainer, parts.metrics.best_at_min(monitor.name))
    if progress.step:
        state = checkpoints.best(folder) if world.rank == 0 else None
        if best := world.gather(state and state["progress"])[0]:
            monitor.update(best["evaluated_at"], best["val"])
        elif progress.best_loss is not None:
            log.warning("%s is missing or damaged: the next evaluation will write a new one.", checkpoints.BEST)
        progress.best_loss = best["best_loss"] if best else None
    return monitor


def settled(parts: Parts, layout: Layout, setup: Setup, progress: Progress) -> tuple[Layout, Progress]:
    """A resumed run keeps its plan while the settings are the same. Any other is planned, if that was asked for."""
    asked = f"{layout.strategy} {list(map(str, layout.devices))} {layout.splitter} {layout.auto} {layout.limits}"
    if (recompute := parts.config.parallel.recompute) != "auto":  # the plan depends on it
        asked += f" recompute={recompute}"
    if progress.layout in (asked, asked + _EAGER):
        layout = replace(layout, eager=progress.layout != asked)
        setup.recomputation.resume(progress.recomputing)
        splitter = replace(layout.splitter, split=tuple(progress.split)) if layout.auto else layout.splitter
        if progress.accumulate > splitter.accumulate:
            splitter = replace(splitter, accumulate=progress.accumulate, fitted=progress.fitted or layout.batch_size)
        return replace(layout, splitter=splitter, auto=False, predicted=progress.predicted), progress
    if layout.auto or layout.limits or layout.tight:
        layout = planned(parts, layout, setup)
    return layout, replace(
        progress,
        layout=asked + _EAGER * layout.eager,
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
    state, progress = _resume(parts, world, folder, layout.capabilities.shards_weights)
    monitor = _monitor(parts, world, folder, progress)
    logger = build("logger", config.logger) if config.logger and world.rank == 0 else None
    setup = make_setup(parts, layout, world)
    layout, progress = settled(parts, layout, setup, progress)
    setup = replace(
        setup, splitter=layout.splitter, state_split=progress.room, graphs=not layout.eager and setup.graphs
    )
    check_links(layout.devices, world)
    # Virtual devices are known to be no faster, and under a limit the whole batch may not be tried on one.
    comparable = len(layout.devices) > 1 and layout.devices[0].type == "cuda" and not (layout.virtual or layout.limits)
    comparable = comparable and not layout.capabilities.shards_weights
    alone = one_device_speed(parts, layout) if comparable and world.rank == 0 else None

    if config.trainer.check:  # after profiling, which expects the model on the host
        if world.rank == 0:
            check_task(parts, layout, setup.update)
        world.gather(None)  # or the others would wait in a collective that the watchdog cannot see

    if torch.cuda.is_initialized():
        gc.collect()
    torch_internals.clear_blas_workspaces()  # those of an earlier run in this process would count as this one's
    devices, built = layout.own_devices(world), list[Strategy]()
    resident = [] if layout.capabilities.shards_weights else [*parts.model.parameters(), *parts.model.buffers()]
    meter = make_meter(devices, lambda: built[0].streams, resident, allocator=layout.on_gpus)
    del resident
    with meter.watch():
        built.append(strategy := BUILDERS[layout.strategy](setup))
        scheduler = parts.make_scheduler(strategy.optimizer)
        if state:
            restore(state, parts, strategy.optimizer, scheduler, setup.update)
    callbacks_state = state.get("callbacks", {}) if state else {}
    del state
    meters = RunMeters(meter, devices, world, separate=layout.on_gpus and not layout.virtual)
    meters.peaks = progress.peaks
    facts = {
        "hardware": [name for names in world.gather([hardware_name(d) for d in devices]) for name in names],
        "train_samples": parts.train_batches.samples,
        **({"one_device_samples_per_s": alone} if alone else {}),
        "torch": str(torch.__version__),
    }
    report_graphs(facts, parts, layout, strategy)
    try:
        trainer = Trainer(
            parts, layout, strategy, scheduler, setup.update, meters, world, folder, progress, monitor, facts
        )
        trainer.callbacks.load_state_dict(callbacks_state)
        del callbacks_state
        if logger is not None:
            trainer.callbacks.add("logger", GuardedLogger(logger, config.logger["_target_"]))
        yield trainer
    finally:
        parts.train_batches.close()
        strategy.close()
