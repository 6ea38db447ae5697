"""`balanced plan`: predicted memory per device, the best split and the largest batch. It trains nothing."""

import argparse
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch

from balanced.cli.auto import with_strategy
from balanced.cli.compose import compose_one
from balanced.comm.world import World
from balanced.core.devices import hardware_name, resolve_devices
from balanced.core.split import Chunker
from balanced.memory.budget import less_margin
from balanced.memory.solver import Plan
from balanced.planning.cost_model import CostModel
from balanced.report.terminal import format_table
from balanced.training.build import build_parts
from balanced.training.config import Config
from balanced.training.graphs import too_short
from balanced.training.layout import Layout, make_layout
from balanced.training.planning import limit_setting
from balanced.training.survey import AUTO_AMONG, RuledOutError, Survey
from balanced.utils.capabilities import STRATEGIES
from balanced.utils.errors import RunError, SettingError, whole_number
from balanced.utils.units import format_bytes, parse_bytes

_COMPARED = [name for name, capabilities in STRATEGIES.items() if not capabilities.one_device]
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


def _recomputing(plan: Plan) -> str:
    if len(plan.recomputing) in (0, len(plan.split)):
        return "yes" if plan.recomputing else "no"
    return f"on {', '.join(map(str, sorted(plan.recomputing)))}"


def _row(cost_model: CostModel, layout: Layout, given: bool) -> tuple[list[str], Plan | None]:
    """A line of the table, and its plan if that fits."""
    capabilities, batch, accumulate = STRATEGIES[cost_model.strategy], layout.batch_size, layout.splitter.accumulate
    splitter = Chunker(len(layout.devices), accumulate=accumulate) if capabilities.even_chunks else layout.splitter
    best = cost_model.find(splitter, batch, auto=not given and not capabilities.even_chunks)
    shown = best or replace(cost_model.assess(splitter, batch), recomputing=cost_model.recomputed)
    largest = _largest_batch(cost_model.recomputing_on(shown.recomputing), accumulate)
    peaks = _run_lengths([format_bytes(peak) for peak in shown.peaks])
    fits, limit = "yes" if cost_model.fits(shown) else "no", f"{largest:,}" + "+" * (largest == _LARGEST)
    layout_cells = _recomputing(shown), _run_lengths(shown.split), str(shown.accumulate)
    return [cost_model.strategy, *layout_cells, peaks, fits, limit], best


def _strategy_table(cost_models: Sequence[CostModel], layout: Layout, given: bool) -> tuple[str, dict[str, Plan]]:
    """The table, and the plans that fit. A strategy has a second line if it could recompute on more devices."""
    rows = [["strategy", "recompute", f"split of {layout.batch_size}", "micro-batches", "predicted peaks", "fits"]]
    rows[0].append("largest batch")
    plans = {}
    for cost_model in cost_models:
        row, plan = _row(cost_model, layout, given)
        rows.append(row)
        if cost_model.recomputing and row[1] != "yes":
            rows.append(_row(cost_model.recomputing_on(range(len(layout.devices))), layout, given)[0])
        if plan and not STRATEGIES[cost_model.strategy].even_chunks:
            plans[cost_model.strategy] = plan
    return format_table(rows), plans


def _print_overrides(plans: dict[str, Plan], config: Config, gpus: int | None) -> None:
    # A split is refused beside gpu0_bsz, or on another number of devices.
    more = " parallel.gpu0_bsz=null" * (config.parallel.gpu0_bsz is not None) + f" parallel.devices={gpus}" * bool(gpus)
    print("\nOverrides to add:")
    for name, plan in plans.items():
        split, recompute = ",".join(map(str, plan.split)), " parallel.recompute=true" * bool(plan.recomputing)
        print(f"  parallel={name} 'parallel.split=[{split}]' trainer.accumulate={plan.accumulate}{recompute}{more}")


def _report(config: Config, gpus: int | None, size: int | None) -> int:
    config = with_strategy(config, "balanced")
    devices = resolve_devices(config.parallel.devices, "parallel.devices")
    layout, _ = make_layout(config, devices if gpus is None else devices[:1] * gpus)
    if gpus is not None:
        layout = replace(layout, limits=_budgets(gpus, size, layout))
    parts = build_parts(config)
    survey = Survey(parts, layout, World(), everything=True, elsewhere=layout.limits if gpus else None)
    cost_models, left_out = {}, dict[str, list[str]]()
    for strategy in _COMPARED:
        try:
            cost_models[strategy] = survey.cost_model(strategy)
        except RuledOutError as error:
            left_out.setdefault(str(error), []).append(strategy)
    notes = [f"Not measured here: {', '.join(names)}, as {why}." for why, names in left_out.items()]
    if not cost_models:
        raise RunError(" ".join(notes))
    names = [hardware_name(device) for device in layout.devices]
    if gpus is not None:
        print(f"An estimate for {f'{gpus} separate GPUs' if gpus > 1 else 'one GPU'}, from measurements on {names[0]}.")
        names = ["GPU"] * gpus
    elif layout.virtual:
        print("These devices are virtual: they share hardware, and divide its free memory.")
    base = cost_models.get("balanced") or cost_models["fsdp"]
    whose = "on each device, under fsdp as all these figures" if base.strategy == "fsdp" else "in all"
    print(f"\n{_device_table(base, names)}\nOptimizer state: {format_bytes(base.costs[0].state.total)} {whose}.\n")

    given = config.parallel.split is not None or isinstance(config.parallel.gpu0_bsz, int)
    table, plans = _strategy_table(list(cost_models.values()), layout, given)
    print(table, *notes, sep="\n")
    print(f"The largest batch is with the best split and trainer.accumulate={layout.splitter.accumulate}.")
    print(f"\n{survey.verdict}")
    if survey.verdict.replays and (why := too_short(parts)):
        print(f"This run would do without them, {why}.")
    if not plans:
        stated = size and config.parallel.memory_limit is None
        setting = f"--memory={format_bytes(size or 0)}" if stated else limit_setting(parts)
        raise SettingError(cost_models.get("fsdp", base).refusal(layout.splitter, layout.batch_size, setting))
    if len(layout.devices) > 1:
        print(survey.pick(AUTO_AMONG))
    _print_overrides(plans, config, gpus)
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
