"""`balanced plan`: predicted memory per device, the best split and the largest batch. It trains nothing."""

import argparse
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch

from balanced.cli.compose import compose_one
from balanced.comm.world import World
from balanced.core.devices import hardware_name, resolve_devices
from balanced.core.split import Chunker
from balanced.memory.budget import less_margin
from balanced.memory.solver import Plan
from balanced.planning.cost_model import CostModel
from balanced.planning.measure import Measurements
from balanced.report.terminal import format_table
from balanced.training.build import build_parts
from balanced.training.config import Config
from balanced.training.layout import Layout, make_layout
from balanced.training.planning import limit_setting, make_planner, measure_run
from balanced.training.strategy_setup import make_setup
from balanced.utils.capabilities import STRATEGIES
from balanced.utils.errors import SettingError, whole_number
from balanced.utils.units import format_bytes, parse_bytes

_COMPARED = {name: capabilities for name, capabilities in STRATEGIES.items() if not capabilities.one_device}
_LARGEST = 2**24


def _run_lengths(values: Sequence[object]) -> str:
    """`2, 21 x3`."""
    counted = [(value, len(list(same))) for value, same in groupby(values)]
    return ", ".join(f"{value}" if count == 1 else f"{value} x{count}" for value, count in counted)


def _device_table(cost_model: CostModel, names: Sequence[str]) -> str:
    rows = [["device", "hardware", "budget", "weights", "gradients", "workspace", "per sample", "in evaluation"]]
    described = []
    for name, budget, c in zip(names, cost_model.budgets, cost_model.costs, strict=True):
        sizes = budget, c.weights, c.grads, c.workspace, c.once.lines[-1][1], c.evaluation.lines[-1][1]
        described.append([name, *map(format_bytes, sizes)])
    for row, same in groupby(enumerate(described), key=lambda pair: pair[1]):
        first, *rest = (index for index, _ in same)
        rows.append([f"{first}-{rest[-1]}" if rest else str(first), *row])
    return format_table(rows)


def _largest_batch(cost_model: CostModel, accumulate: int) -> int:
    def too_large(batch: int) -> bool:
        if STRATEGIES[cost_model.strategy].even_chunks:
            plan: Plan | None = cost_model.assess(Chunker(len(cost_model.budgets), accumulate=accumulate), batch)
        else:
            plan = cost_model.best(batch, accumulate, more=False)
        return plan is None or not cost_model.fits(plan)

    return bisect_left(range(1, _LARGEST + 1), True, key=too_large)


def _budgets(gpus: int, size: int | None, layout: Layout) -> list[int]:
    """Those of GPUs that are not here. Without a size they are like the first device."""
    if layout.limits:
        if size and max(layout.limits) > size:
            raise SettingError(
                f"parallel.memory_limit gives a device {format_bytes(max(layout.limits))}, but --memory is "
                f"{format_bytes(size)}: lower the limit, or leave one of them out."
            )
        return layout.limits
    if not size and layout.devices[0].type != "cuda":
        raise SettingError(f"--gpus={gpus} needs the size of a GPU: add --memory, as in --memory 24GiB.")
    return [less_margin(size or torch.cuda.mem_get_info(layout.devices[0])[1])] * gpus


def _report(config: Config, gpus: int | None, size: int | None) -> int:
    config = replace(config, parallel=replace(config.parallel, strategy="balanced"))
    devices = resolve_devices(config.parallel.devices, "parallel.devices")
    layout, _ = make_layout(config, devices if gpus is None else devices[:1] * gpus)
    if gpus is not None:
        layout = replace(layout, limits=_budgets(gpus, size, layout))
    parts, batch = build_parts(config), layout.batch_size
    setup = make_setup(parts, layout, World())
    found = measure_run(parts, layout, make_planner(parts, layout, setup), gathered=True)
    names = [hardware_name(device) for device in layout.devices]
    if gpus is not None and layout.limits:
        found, layout = Measurements(found.costs, layout.limits, None), replace(layout, virtual=False)
        print(f"An estimate for {f'{gpus} separate GPUs' if gpus > 1 else 'one GPU'}, from measurements on {names[0]}.")
        names = ["GPU"] * gpus
    elif layout.virtual:
        print("These devices are virtual: they share hardware, and divide its free memory.")
    base = make_planner(parts, layout, setup).cost_model(found)
    print(f"\n{_device_table(base, names)}\nOptimizer state: {format_bytes(found.costs[0].state.total)} in all.\n")

    given = config.parallel.split is not None or isinstance(config.parallel.gpu0_bsz, int)
    accumulate, plans = layout.splitter.accumulate, {}
    rows = [["strategy", f"split of {batch}", "micro-batches", "predicted peaks", "fits", "largest batch"]]
    for strategy, capabilities in _COMPARED.items():
        cost_model = replace(base, strategy=strategy)
        splitter = Chunker(len(layout.devices), accumulate=accumulate) if capabilities.even_chunks else layout.splitter
        best = plans[strategy] = cost_model.find(splitter, batch, auto=not given and not capabilities.even_chunks)
        shown = best or cost_model.assess(splitter, batch)
        largest = _largest_batch(cost_model, accumulate)
        peaks = _run_lengths([format_bytes(peak) for peak in shown.peaks])
        fits = "yes" if cost_model.fits(shown) else "no"
        limit = f"{largest:,}" + "+" * (largest == _LARGEST)
        rows.append([strategy, _run_lengths(shown.split), str(shown.accumulate), peaks, fits, limit])
    print(format_table(rows))
    print(f"The largest batch is with the best split and trainer.accumulate={accumulate}.")
    if not (fitting := {name: plan for name, plan in plans.items() if plan and not STRATEGIES[name].even_chunks}):
        stated = size and config.parallel.memory_limit is None
        setting = f"--memory={format_bytes(size or 0)}" if stated else limit_setting(parts)
        raise SettingError(base.refusal(layout.splitter, batch, setting))
    # A split is refused beside gpu0_bsz, or on another number of devices.
    more = " parallel.gpu0_bsz=null" * (config.parallel.gpu0_bsz is not None) + f" parallel.devices={gpus}" * bool(gpus)
    print("\nOverrides to add:")
    for name, plan in fitting.items():
        split = ",".join(map(str, plan.split))
        print(f"  parallel={name} 'parallel.split=[{split}]' trainer.accumulate={plan.accumulate}{more}")
    return 0


def main(arguments: Sequence[str]) -> int:
    """Run `balanced plan`."""
    parser = argparse.ArgumentParser("balanced plan", usage="%(prog)s [options] [overrides]", allow_abbrev=False)
    parser.add_argument("--gpus", type=int, help="plan for this many GPUs, from the first device here")
    parser.add_argument("--memory", help="the size of each of those, such as 24GiB")
    options, overrides = parser.parse_known_args(arguments)
    if options.gpus is not None:
        whole_number("--gpus", options.gpus, 1)
    elif options.memory:
        raise SettingError(f"--memory={options.memory} needs --gpus. For the devices here, use parallel.memory_limit.")
    size = parse_bytes("--memory", options.memory) if options.memory is not None else None
    return compose_one(overrides, lambda config: _report(config, options.gpus, size))
