"""Step time, host time, peak memory and the largest batch, side by side in one run."""

import argparse
import importlib.util
import logging
from dataclasses import replace

import torch

from balanced.devices import CPU, all_gpus, hardware_name, is_virtual
from balanced.memory.meters import imbalance
from benchmarks import product
from benchmarks.contestants import CONTESTANTS, fresh, measure
from benchmarks.timing import CHECKED_STEPS, Result, Stopwatch
from benchmarks.workloads import FULL, QUICK, Workload

RATIOS = [
    ("DataParallel", "balanced"),
    ("DataParallel", "balanced_local"),
    ("DataParallel", "balanced_no_graphs"),
    ("DataParallel", "wrapper"),
    ("DataParallel", "wrapper_local"),
    ("balanced", "graph"),
    ("balanced", "balanced_alone"),
    ("balanced", "balanced_local"),
    ("balanced_compiled", "compile"),
    ("single", "eager"),
    ("ddp", "hand_ddp"),
    ("single", "lightning"),
    ("ddp", "lightning_ddp"),
]


def _mib(sizes: list[int]) -> str:
    return " ".join(f"{size / 2**20:,.0f}" for size in sizes) or "-"


def speed(name: str, workload: Workload, devices: list[torch.device], chosen: list[str], quick: bool) -> bool:
    """False if a contestant failed. The others still run."""
    print(f"{'':20}{'loss':>8}{'step ms':>10}{'host ms':>10}  reserved MiB, allocated MiB")
    results: dict[str, Result] = {}
    passed = True
    for label in chosen:
        contestant, batchnorm = CONTESTANTS[label], name == "resnet"
        if (contestant.needs_gpu and devices[0] == CPU) or (label.endswith("_local") and not batchnorm):
            continue
        if label.startswith("lightning") and not importlib.util.find_spec("lightning"):
            print(f"{label:20}not installed")
            continue
        if batchnorm and "compile" in label:
            continue  # BatchNorm's meetings cut a compiled model at every layer
        expected = results["eager"].loss if "eager" in results and (contestant.whole_batch or not batchnorm) else None
        watch = Stopwatch(devices, expected)
        if quick or contestant.slow:  # the harness's memory meter watches steps 16 and 32
            watch = replace(watch, start=CHECKED_STEPS + 1 if contestant.peer else 17, window=3, seconds=0)
        try:
            got = results[label] = measure(contestant, workload, devices, watch)
        except Exception as error:
            print(f"{label:20}FAILED: {error!r}", flush=True)
            passed = False
            continue
        figures = f"{got.loss:8.4f}{got.step_ms:10.2f}{got.host_ms:10.2f}  {_mib(got.reserved)}, {_mib(got.allocated)}"
        print(f"{label:20}{figures}", flush=True)
    for a, b in RATIOS:
        if a in results and b in results:
            print(f"  time of {a} over {b}: {results[a].step_ms / results[b].step_ms:.2f}")
    return passed


def memory(workload: Workload, devices: list[torch.device]) -> None:
    """In fp32. The cap is `dp`'s peak, and the largest batch is run, not predicted."""

    def peaks(strategy: str, batch: int) -> list[int]:
        fresh(devices)
        return product.peaks(workload.config(f"parallel={strategy}", f"trainer.batch_size={batch}"), devices)

    found = {strategy: peaks(strategy, workload.batch) for strategy in ("dp", "balanced")}
    for strategy, sizes in found.items():
        print(f"fp32 peaks of {strategy}: {_mib(sizes)} MiB, imbalance {imbalance(sizes):.3f}", flush=True)
    cap, count, share = max(found["dp"]), len(devices), -(-workload.batch // len(devices))
    per_row = (max(peaks("balanced", 2 * share * count)) - max(found["balanced"])) / share
    share += int((cap - max(found["balanced"])) // per_row)
    while (peak := max(peaks("balanced", share * count))) > cap:
        share -= max(1, int((peak - cap) // per_row))
    print(
        f"largest batch of balanced under dp's peak: {share * count}, {share * count / workload.batch:.2f} times dp's"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny models on the CPU: shows that it runs, not how fast")
    parser.add_argument("--workloads", nargs="+", choices=FULL, default=list(FULL))
    parser.add_argument("--only", nargs="+", choices=[*CONTESTANTS, "memory"], default=[*CONTESTANTS, "memory"])
    options = parser.parse_args()
    gpus = [] if options.quick else all_gpus()
    if not (gpus or options.quick):
        parser.error("there is no GPU: use --quick")
    logging.getLogger("balanced").setLevel(logging.ERROR)
    passed = True
    for name, workload in (QUICK if options.quick else FULL).items():
        if name in options.workloads:
            devices = gpus if len(gpus) > 1 else (gpus or [CPU]) * workload.virtual_devices
            kind = "virtual devices" if is_virtual(devices) else "separate GPUs"
            print(f"\n{name}: {len(devices)} {kind} on {hardware_name(devices[0])}, torch {torch.__version__}")
            chosen = [label for label in CONTESTANTS if label in options.only]
            passed &= speed(name, workload, devices, chosen, options.quick)
            if "memory" in options.only and name == "wide_output":
                memory(workload, devices)
    raise SystemExit(0 if passed else 1)


if __name__ == "__main__":
    main()
