"""What `balanced eval` and `balanced predict` share: a run's stored settings, with overrides, on its devices."""

import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from balanced.cli.auto import choose_layout
from balanced.cli.compose import quoted, run_hydra, users_parts
from balanced.cli.logs import logging_to_console
from balanced.cli.rank import using_gpus
from balanced.cli.resume import resumed_settings, resuming, working_as
from balanced.cli.stored_run import read_stored
from balanced.comm.world import World
from balanced.launch import torchrun
from balanced.launch.process_group import run_in_ranks
from balanced.launch.spawn import Fail
from balanced.launch.watchdog import watched
from balanced.training.config import Config, parse
from balanced.training.layout import Layout
from balanced.utils.errors import RunError, SettingError
from balanced.utils.run_folder import CONFIG

Work = Callable[[Config, Layout, World, Path], dict[str, Any]]
log = logging.getLogger("balanced")


def _run_rank(work: Work, config: Config, layout: Layout, folder: Path, world: World, fail: Fail) -> dict[str, Any]:
    where = str(layout.own_devices(world)[0])
    with (
        logging_to_console() if layout.capabilities.process_per_device and world.rank == 0 else nullcontext(),
        watched(config.parallel.timeout_s, world, where, folder, fail),
        using_gpus(config, layout, world),
    ):
        return work(config, layout, world, folder)


def run_on_stored(work: Work, folder: Path, overrides: Sequence[str]) -> dict[str, Any] | None:
    """Rank 0's result of `work`. None if Hydra only showed something, as for `--cfg job`."""
    if torchrun.is_worker():
        raise SettingError("This command starts its own processes, on one machine: run it without torchrun.")
    if sweep := next((each for each in overrides if each in ("-m", "--multirun") or each.startswith("resume=")), None):
        raise SettingError(f"{sweep} is for `balanced train`: this command takes one run's folder, and runs once.")
    if not (folder / CONFIG).is_file():
        raise SettingError(f"{folder} is not a run's folder: give the one that holds {CONFIG}.")
    folder, results = folder.resolve(), []

    errors: list[Exception] = []

    def task(_: DictConfig) -> None:
        try:
            job()
        except (SettingError, RunError) as error:  # Hydra would head it with overrides that the user never typed
            errors.append(error)

    def job() -> None:
        stored = read_stored(folder)
        assert stored is not None
        with logging_to_console(), users_parts():
            composed = resumed_settings(stored, folder)[0]
            with working_as(stored):
                config = parse(composed)
                if not any(each.lstrip("+").startswith("debug") for each in overrides):
                    config = replace(config, debug={})  # a debug run's limits would leave samples out
                layout = choose_layout(config, folder)[0]  # its warnings are about training
                target = partial(_run_rank, work, config, layout, folder)
                ranks = layout.capabilities.process_per_device
                results.append(run_in_ranks(target, layout.devices) if ranks else target(World(), log.error))

    with tempfile.TemporaryDirectory() as scratch:
        arguments = [f"resume={folder}", *overrides, f"hydra.run.dir={quoted(Path(scratch).as_posix())}"]
        with resuming(arguments) as adapted:
            run_hydra(task, adapted)
    if errors:
        raise errors[0]
    return results[0] if results else None


def describe(result: dict[str, Any]) -> str:
    """Which weights were run on which data."""
    step = "" if result["step"] is None else f" (step {result['step']})"
    return f"{result['weights']}{step} on {result['samples']:,} samples of {result['data']}"
