"""Putting one rank's run together, from the configuration and any checkpoint."""

import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from balanced.errors import SettingError
from balanced.memory.meters import make_meter
from balanced.replicas.batchnorm import norm_layers, uses_batch_statistics
from balanced.strategies import BUILDERS
from balanced.strategies.base import Setup, Strategy
from balanced.training import checkpoints
from balanced.training.config import Config
from balanced.training.gauges import Gauges
from balanced.training.layout import Layout
from balanced.training.loop import Run
from balanced.training.parts import Parts, build_parts
from balanced.training.state import Progress, check_fits, restore
from balanced.update import Update
from balanced.world import World

log = logging.getLogger("balanced")


def make_setup(parts: Parts, layout: Layout, world: World) -> Setup:
    parallel, trainer = parts.config.parallel, parts.config.trainer
    split = sum(share > 0 for share in layout.split) > 1
    batch_statistics = uses_batch_statistics(norm_layers(list(parts.model.modules())))
    meets = batch_statistics and parallel.batchnorm == "sync" and len(layout.devices) > 1
    if batch_statistics and split and layout.strategy == "dp":
        log.warning(
            "parallel=dp cannot honour parallel.batchnorm=%s: as in torch, each share is normalised alone "
            "and only device 0's running statistics are kept.",
            parallel.batchnorm,
        )
    graphs = parts.graph_safe and not meets if parallel.graphs == "auto" else bool(parallel.graphs)
    return Setup(
        parts.model,
        parts.task,
        parts.make_optimizer,
        layout.devices,
        layout.splitter,
        Update(trainer.precision, trainer.clip_norm),
        world,
        parallel.batchnorm,
        graphs and any(device.type == "cuda" for device in layout.devices),
        None if parallel.shard_optimizer == "auto" else bool(parallel.shard_optimizer),
        parallel.recover,
        layout.room,
    )


def own_devices(layout: Layout, world: World) -> list[torch.device]:
    return layout.devices if world.size == 1 else [layout.devices[world.rank]]


def hardware_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} ({platform.machine()})"


def _saved_state(parts: Parts, folder: Path) -> dict[str, Any] | None:
    if parts.config.resume is None:
        return None
    if (found := checkpoints.newest(folder)) is None:
        log.warning("%s has no checkpoint yet: starting it from the beginning.", folder)
        return None
    check_fits(*found, parts)
    parts.model.load_state_dict(found[1]["model"])
    return found[1]


@contextmanager
def prepared(config: Config, layout: Layout, world: World, folder: Path) -> Iterator[Run]:
    """It writes nothing, so a run that is refused here leaves its folder as it was."""
    parts = build_parts(config)
    state = _saved_state(parts, folder)
    progress = Progress(**state["progress"]) if state else Progress()
    if len(set(world.gather(progress.step))) > 1:
        raise SettingError(f"resume={folder} is not the same on every machine: put it on a shared file system.")

    name = f"{layout.strategy} {[str(d) for d in layout.devices]} {layout.split} {layout.splitter.accumulate}"
    if progress.layout != name:
        progress = replace(progress, layout=name, accumulate=layout.splitter.accumulate, peaks=[], samples_per_s=None)
    setup = make_setup(parts, layout, world)
    setup = replace(setup, splitter=replace(setup.splitter, accumulate=progress.accumulate))

    devices, built = own_devices(layout, world), list[Strategy]()
    on_gpus = all(device.type == "cuda" for device in layout.devices)
    resident = [*parts.model.parameters(), *parts.model.buffers()]
    meter = make_meter(devices, lambda: built[0].lanes, resident, allocator=on_gpus)
    del resident
    with meter.watch():
        built.append(strategy := BUILDERS[layout.strategy](setup))
        scheduler = parts.make_scheduler(strategy.optimizer)
        if state:
            restore(state, parts, strategy.optimizer, scheduler, setup.update)
    del state
    gauges = Gauges(meter, devices, world, separate=on_gpus and not layout.virtual)
    gauges.peaks = progress.peaks
    facts = {
        "hardware": [name for names in world.gather([hardware_name(d) for d in devices]) for name in names],
        "train_samples": len(parts.train),
        "graphs": setup.graphs and layout.strategy == "balanced",
        "torch": str(torch.__version__),
    }
    try:
        yield Run(parts, layout, strategy, scheduler, setup.update, gauges, world, folder, progress, facts)
    finally:
        strategy.close()
