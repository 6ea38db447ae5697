"""`parallel=auto`: the layout of a command, with the strategy picked before any rank is started."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from balanced.cli.rank import using_gpus
from balanced.comm.world import World
from balanced.launch.spawn import Fail, run_in_children
from balanced.training.build import build_parts
from balanced.training.config import Config
from balanced.training.layout import Layout, make_layout
from balanced.training.survey import AUTO_AMONG, Pick, Survey
from balanced.utils.capabilities import STRATEGIES
from balanced.utils.run_folder import read_summary

AUTO = "auto"
log = logging.getLogger("balanced")


class Ranks(NamedTuple):
    """The processes that torchrun has started."""

    world: World
    devices: list[torch.device]
    virtual: bool


def with_strategy(config: Config, strategy: str) -> Config:
    """`config` with another strategy."""
    return replace(config, parallel=replace(config.parallel, strategy=strategy))


@contextmanager
def _quiet() -> Iterator[None]:
    """The run builds its parts again, and says then what there is to say of them."""
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


def _measured(config: Config, layout: Layout, among: Sequence[str], world: World) -> Pick:
    with _quiet(), using_gpus(config, layout, world):
        parts = build_parts(config)
        try:
            return Survey(parts, layout, world).pick(among)
        finally:
            parts.train_batches.close()
            del parts
            gc.collect()


def _in_child(config: Config, layout: Layout, among: Sequence[str], rank: int, fail: Fail) -> Pick:
    return _measured(config, layout, among, World())


def _earlier(folder: Path | None, layout: Layout, among: Sequence[str]) -> Pick | None:
    """What was picked for the run in `folder`, if that had these devices and limits."""
    with suppress(ValueError):  # a damaged summary
        summary = read_summary(folder) if folder else {}
        picked, same = summary.get("picked") or {}, summary.get("devices") == list(map(str, layout.devices))
        if same and summary["strategy"] in among and picked and picked["limits"] == layout.limits:
            return Pick(summary["strategy"], picked["reason"])
    return None


def choose_layout(
    config: Config,
    folder: Path | None = None,
    *,
    isolated: bool = False,
    stop: Callable[[], bool] = lambda: False,
    ranks: Ranks | None = None,
) -> tuple[Layout, list[str]]:
    """`make_layout`, for `parallel=auto` too. The run in `folder` keeps what was picked for it.

    The model is measured in a child process if it is to be `isolated`, or if this one would be left with a context on
    a GPU. Under torchrun the `ranks` measure it.
    """
    world, devices, virtual = ranks or (World(), None, None)
    if config.parallel.strategy != AUTO:
        return make_layout(config, devices)
    among = [name for name in AUTO_AMONG if ranks is None or STRATEGIES[name].process_per_device]
    first = with_strategy(config, among[0])
    layout = make_layout(first, devices)[0]
    layout = layout if virtual is None else replace(layout, virtual=virtual)
    if pick := world.gather(_earlier(folder, layout, among))[0]:
        log.info("parallel=auto keeps %s, which it picked for this run.", pick.strategy)
    else:
        if len(layout.devices) == 1:
            pick = Pick(among[0], "there is one device")
        elif ranks is None and (isolated or any(device.type == "cuda" for device in layout.devices)):
            pick = run_in_children(partial(_in_child, first, layout, among), 1, stop)
        else:
            pick = _measured(first, layout, among, world)
        log.info("%s", pick)
    layout, warnings = make_layout(with_strategy(config, pick.strategy), devices)
    return replace(layout, reason=pick.reason, tight=pick.tight), warnings
