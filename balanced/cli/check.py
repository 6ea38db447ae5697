"""`balanced check`: does this model train under this strategy as it does on one device?"""

import argparse
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from balanced.cli.auto import choose_layout
from balanced.cli.compose import compose_one
from balanced.comm.world import World
from balanced.launch.process_group import run_in_ranks
from balanced.launch.spawn import Fail
from balanced.training.config import Config
from balanced.training.layout import Layout
from balanced.training.parity.comparison import Difference, Record, differences
from balanced.training.parity.runs import ParityCheck, likely_causes
from balanced.training.preflight import compare_ranks
from balanced.utils.capabilities import STRATEGIES
from balanced.utils.errors import GraphError, RunError

_SHOWN = 12
_OPTIMIZER = (
    "the optimizer, as all agrees while the weights stay fixed. If it couples tensors or keeps state of its own, use "
    "parallel.shard_optimizer=false. Otherwise the model keeps something that it derives from its weights."
)


def _listed(found: list[Difference]) -> list[str]:
    lines = [f"  {each.kind:9}{each.name:40} relative error {each.error:.1e}" for each in found[:_SHOWN]]
    return lines + [f"  and {len(found) - _SHOWN} more"] * (len(found) > _SHOWN)


def _refuse_infinite(expected: Record) -> None:
    for (kind, name, _), value in expected.items():
        if kind in ("loss", "gradient") and value is not None and not value.isfinite().all():
            what = f"gradient of {name}" if name else kind
            raise RunError(f"The {what} is not finite on one device, so nothing can be compared: fix that first.")


@contextmanager
def _each_message_once() -> Iterator[None]:
    """The model and the strategy are built more than once, and would repeat what they have to say."""
    log, seen = logging.getLogger("balanced"), set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@_each_message_once()
def _compare(config: Config, layout: Layout, world: World, fail: Fail | None = None) -> tuple[list[str], bool]:
    check = ParityCheck(config, layout, world)
    compare_ranks(check.parts, world)
    layout = check.layout
    lines = [
        f"parallel={layout.strategy} with the split {', '.join(map(str, layout.split))} against one device: "
        f"{check.steps} batches in {check.precision}, tolerance {check.tolerance:.0e}.",
        *check.notes,
    ]
    try:
        got, trained = check.under_strategy(), check.trained_under_strategy()
    except GraphError as refusal:
        return [*lines, f"MISMATCH. {refusal}", "Likely cause: Python branching under a CUDA graph."], False
    if world.rank:
        return [], True
    _refuse_infinite(expected := check.on_one_device())
    found, largest = differences(got, expected, check.tolerance)
    rows, alone = check.rows()
    lines.append(f"Rows of the first batch: {', '.join(f'{n:g}' for n in rows)} on the devices, and {alone:g} on one.")
    if (error := abs(sum(rows) - alone) / (alone or 1)) > 1e-6:
        found.insert(0, Difference("rows", "", error))
    if found:
        causes = likely_causes(check, expected, found)
    else:
        found, error = check.training_differences(trained, (got, expected))
        largest, causes = max(largest, error), [_OPTIMIZER]
    if found:
        return [*lines, "MISMATCH in:", *_listed(found), *(f"Likely cause: {cause}" for cause in causes)], False
    agreed = (
        f"the rows, loss and gradients agree, and so do the weights and buffers after {check.steps} optimizer steps"
    )
    return [*lines, f"OK: {agreed} (largest relative error {largest:.1e})."], True


def _check(config: Config) -> int:
    layout, warnings = choose_layout(config)
    if STRATEGIES[layout.strategy].process_per_device:
        lines, passed = run_in_ranks(partial(_compare, config, layout), layout.devices)
    else:
        lines, passed = _compare(config, layout, World())
    print("\n".join([*(f"Warning: {warning}" for warning in warnings), *lines]))
    return 0 if passed else 1


def main(arguments: Sequence[str]) -> int:
    """Run `balanced check`. The exit status is 1 on a mismatch."""
    about = "Compare a strategy's rows, loss, gradients and weights with one device's. It takes train's overrides."
    parser = argparse.ArgumentParser("balanced check", "%(prog)s [overrides]", about, allow_abbrev=False)
    return compose_one(parser.parse_known_args(arguments)[1], _check)
