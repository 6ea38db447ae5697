"""`balanced check`: does this model get the one-device gradient under this strategy?"""

import argparse
from collections.abc import Sequence
from functools import partial

from balanced.app.compose import compose_one
from balanced.errors import RunError
from balanced.training.config import Config
from balanced.training.group import run_in_ranks
from balanced.training.launch import Fail
from balanced.training.layout import Layout, make_layout
from balanced.training.trial import Difference, Trial, differences, likely_causes
from balanced.world import World

_SHOWN = 12


def _listed(found: list[Difference]) -> list[str]:
    lines = [f"  {each.kind:9}{each.name:40} relative error {each.error:.1e}" for each in found[:_SHOWN]]
    return lines + [f"  and {len(found) - _SHOWN} more"] * (len(found) > _SHOWN)


def _verdict(config: Config, layout: Layout, world: World, fail: Fail | None = None) -> tuple[list[str], bool]:
    trial = Trial(config, layout, world)
    got = trial.under_strategy()
    if world.rank:
        return [], True
    layout = trial.layout
    lines = [
        f"parallel={layout.strategy} with the split {', '.join(map(str, layout.split))} against one device: "
        f"{trial.steps} batches in {trial.precision}, tolerance {trial.tolerance:.0e}.",
        *trial.notes,
    ]
    if isinstance(got, str):
        return [*lines, f"MISMATCH. {got}", "Likely cause: Python branching under a CUDA graph."], False
    expected = trial.on_one_device()
    for (kind, name, _), value in expected.items():
        if kind != "buffer" and value is not None and not value.isfinite().all():
            what = f"gradient of {name}" if name else kind
            raise RunError(f"The {what} is not finite on one device, so nothing can be compared: fix that first.")
    found, largest = differences(got, expected, trial.tolerance)
    if not found:
        return [*lines, f"OK: the loss, gradients and buffers agree (largest relative error {largest:.1e})."], True
    causes = [f"Likely cause: {cause}" for cause in likely_causes(trial, expected, found)]
    return [*lines, "MISMATCH in:", *_listed(found), *causes], False


def _check(config: Config) -> int:
    layout, warnings = make_layout(config)
    if layout.strategy == "ddp":
        lines, passed = run_in_ranks(partial(_verdict, config, layout), layout.devices)
    else:
        lines, passed = _verdict(config, layout, World())
    print("\n".join([*(f"Warning: {warning}" for warning in warnings), *lines]))
    return 0 if passed else 1


def main(arguments: Sequence[str]) -> int:
    description = "Compare a strategy's loss, gradients and buffers with one device's. It takes train's overrides."
    parser = argparse.ArgumentParser("balanced check", "%(prog)s [overrides]", description, allow_abbrev=False)
    return compose_one(parser.parse_known_args(arguments)[1], _check)
