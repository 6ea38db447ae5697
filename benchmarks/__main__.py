"""Step time, host time, peak memory and the largest batch, side by side in one run."""

import argparse
import importlib.util
import logging
import statistics
from dataclasses import replace

import torch

from balanced.core.devices import CPU, all_gpus, hardware_name, is_virtual
from balanced.memory.meters import imbalance
from benchmarks import product
from benchmarks.contestants import CONTESTANTS, fresh, measure
from benchmarks.timing import CHECKED_STEPS, Result, Stopwatch
from benchmarks.workloads import FULL, QUICK, Workload

RATIOS = [
    ("balanced", "eager"),
    ("DataParallel", "balanced"),
    ("DataParallel", "balanced_local"),
    ("DataParallel", "balanced_no_graphs"),
    ("wrapper", "DataParallel"),
    ("wrapper_local", "DataParallel"),
    ("balanced", "graph"),
    ("balanced", "balanced_alone"),
    ("balanced", "balanced_local"),
    ("balanced_pcie", "balanced_pcie_late"),
    ("balanced_compiled", "compile"),
    ("single", "eager"),
    ("ddp", "hand_ddp"),
    ("single", "lightning"),
    ("ddp", "lightning_ddp"),
]


def _mib(sizes: list[int]) -> str:
    return " ".join(f"{size / 2**20:,.0f}" for size in sizes) or "-"


def _obstacle(label: str, workload: str, quick: bool) -> str | None:
    """Why `label` cannot run on that workload, if it cannot."""
    if label == "memory":
        return None if workload == "wide_output" else "is measured on wide_output only"
    if label.startswith("lightning") and not importlib.util.find_spec("lightning"):
        return "needs Lightning: pip install lightning"
    if CONTESTANTS[label].needs_gpu and quick:
        return "needs a GPU, which --quick does not use"
    if not importlib.util.find_spec(library := FULL[workload].library):
        return f"needs {library}: pip install {library}"
    if FULL[workload].batchnorm:  # synchronised BatchNorm breaks the compiled graph at every layer
        return "needs a workload without BatchNorm" if "compile" in label else None
    return "needs a workload with BatchNorm: resnet" if label.endswith("_local") else None


def speed(workload: Workload, devices: list[torch.device], asked: set[str], options: argparse.Namespace) -> bool:
    """False if a contestant failed. The others still run."""
    batchnorm, passed = workload.batchnorm, True
    chosen = [label for label in CONTESTANTS if label in {"eager", *asked}]  # eager's loss is the reference
    print(f"{'':20}{'loss':>8}{'step ms':>10}{'host ms':>10}  reserved MiB, allocated MiB")
    results: dict[str, list[Result]] = {}
    for label in chosen * options.rounds:
        contestant = CONTESTANTS[label]
        checked = "eager" in results and (contestant.whole_batch or not batchnorm)
        watch = Stopwatch(devices, results["eager"][0].loss if checked else None, workload.tolerance)
        if options.quick or contestant.slow:  # the harness's memory meter watches steps 16 and 32
            watch = replace(watch, start=CHECKED_STEPS + 1 if contestant.peer else 17, window=3, seconds=0)
        try:
            got = measure(contestant, workload, devices, watch)
        except Exception as error:
            print(f"{label:20}FAILED: {error!r}", flush=True)
            passed = False
            continue
        results.setdefault(label, []).append(got)
        figures = f"{got.loss:8.4f}{got.step_ms:10.2f}{got.host_ms:10.2f}  {_mib(got.reserved)}, {_mib(got.allocated)}"
        print(f"{label:20}{figures}", flush=True)
    for a, b in RATIOS:
        if a in results and b in results:
            ratios = [x.step_ms / y.step_ms for x, y in zip(results[a], results[b], strict=False)]
            spread = f" (the median of {min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)
            print(f"  time of {a} over {b}: {statistics.median(ratios):.2f}{spread}")
    for other, figure in ("eager", "step_ms"), ("balanced_virtual", "host_ms"):
        if "balanced" in results and other in results:
            pairs = zip(results["balanced"], results[other], strict=False)
            ratio = statistics.median(ours.host_ms / getattr(theirs, figure) for ours, theirs in pairs)
            print(f"  host time of balanced over {other}'s {figure.removesuffix('_ms')} time: {ratio:.2f}")
    return passed


def memory(workload: Workload, devices: list[torch.device]) -> None:
    """In fp32. The cap is `dp`'s peak, and the largest batch is run, not predicted."""

    def peaks(setting: str, batch: int) -> list[int]:
        fresh(devices)
        return product.peaks(workload.config(*setting.split(), f"trainer.batch_size={batch}"), devices)

    gathered, resident = "parallel=dp", ["parallel=balanced", "parallel=balanced +task.sliced=false"]
    found = {setting: peaks(setting, workload.batch) for setting in (gathered, *resident)}
    for setting, sizes in found.items():
        print(f"fp32 peaks with {setting}: {_mib(sizes)} MiB, imbalance {imbalance(sizes):.3f}", flush=True)
    cap, count = max(found[gathered]), len(devices)
    for setting in resident:
        share, peak = -(-workload.batch // count), max(found[setting])
        per_row = (max(peaks(setting, 2 * share * count)) - peak) / share
        share += int((cap - peak) // per_row)
        while (peak := max(peaks(setting, share * count))) > cap:
            share -= max(1, int((peak - cap) // per_row))
        batch = share * count
        print(f"largest batch with {setting} under dp's peak: {batch}, {batch / workload.batch:.2f} times dp's")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny models on the CPU: shows that it runs, not how fast")
    parser.add_argument("--workloads", nargs="+", choices=FULL)
    parser.add_argument("--only", nargs="+", choices=[*CONTESTANTS, "memory"])
    parser.add_argument("--rounds", type=int, default=1, help="contestants take turns, against a host's changing speed")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds {options.rounds} would run nothing: use 1 or more")
    if not (options.quick or all_gpus()):
        parser.error("there is no GPU: use --quick")
    known = QUICK if options.quick else FULL
    for name in options.workloads or ():
        if name not in known:
            parser.error(f"--workloads {name} has no quick form: use {' or '.join(QUICK)}, or leave out --quick")
    options.workloads = {name: workload for name, workload in known.items() if name in (options.workloads or known)}
    for label in options.only or ():
        obstacles = [_obstacle(label, name, options.quick) for name in options.workloads]
        if all(obstacles):
            parser.error(f"--only {label} {obstacles[0]}")
    options.only = options.only or [*CONTESTANTS, "memory"]
    return options


def main() -> None:
    options = _options()
    gpus = [] if options.quick else all_gpus()
    logging.getLogger("balanced").setLevel(logging.ERROR)
    passed = True
    for name, workload in options.workloads.items():
        devices = gpus if len(gpus) > 1 else (gpus or [CPU]) * workload.virtual_devices
        kind = "virtual devices" if is_virtual(devices) else "separate GPUs"
        print(f"\n{name}: {len(devices)} {kind} on {hardware_name(devices[0])}, torch {torch.__version__}")
        obstacles = {label: _obstacle(label, name, options.quick) for label in options.only}
        labels = [label for label, obstacle in obstacles.items() if not obstacle]
        for obstacle in filter(None, dict.fromkeys(obstacles.values())):
            print(f"Left out: {', '.join(label for label in obstacles if obstacles[label] == obstacle)} ({obstacle})")
        if contestants := CONTESTANTS.keys() & labels:
            passed &= speed(workload, devices, contestants, options)
        if "memory" in labels:
            memory(workload, devices)
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
