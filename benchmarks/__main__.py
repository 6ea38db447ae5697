"""Step time, host time, peak memory and the largest batch, side by side in one run."""

import argparse
import gc
import importlib.util
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from balanced import private
from balanced.devices import CPU, all_gpus, hardware_name, is_virtual, separate_gpus
from balanced.memory.meters import imbalance
from balanced.training.group import host_store, joined, local_store
from balanced.training.launch import Fail, run_in_children
from balanced.training.parts import Parts, build_parts
from balanced.world import World
from benchmarks import peers, product
from benchmarks.timing import CHECKED_STEPS, Result, Stopwatch
from benchmarks.workloads import FULL, QUICK, Workload


@dataclass(frozen=True)
class Contestant:
    devices: str  # one, all, or ranks: one process for each physical device
    peer: Callable[[Parts, Stopwatch, World], Result] | None = None
    overrides: tuple[str, ...] = ()
    needs_gpu: bool = False
    whole_batch: bool = True  # False where BatchNorm sees shares, so that its loss is not one device's


CONTESTANTS = {
    "eager": Contestant("one", peers.eager),
    "single": Contestant("one", overrides=("parallel=single",)),
    "lightning": Contestant("one", peers.lightning),
    "hand_ddp": Contestant("ranks", peers.distributed, whole_batch=False),
    "ddp": Contestant("ranks", overrides=("parallel=ddp",)),
    "graph": Contestant("one", peers.graphed, needs_gpu=True),
    "compile": Contestant("one", peers.compiled, needs_gpu=True),
    "DataParallel": Contestant("all", peers.data_parallel, needs_gpu=True, whole_batch=False),
    "wrapper": Contestant("all", peers.wrapper),
    "wrapper_local": Contestant("all", partial(peers.wrapper, batchnorm="local"), whole_batch=False),
    "balanced_no_graphs": Contestant("all", overrides=("parallel.graphs=false",), needs_gpu=True),
    "balanced": Contestant("all"),
    "balanced_local": Contestant("all", overrides=("parallel.batchnorm=local",), whole_batch=False),
    "balanced_compiled": Contestant("all", overrides=("trainer.compile=true",), needs_gpu=True),
}
RATIOS = [
    ("DataParallel", "balanced"),
    ("DataParallel", "balanced_local"),
    ("DataParallel", "balanced_no_graphs"),
    ("DataParallel", "wrapper"),
    ("DataParallel", "wrapper_local"),
    ("balanced", "graph"),
    ("balanced_compiled", "compile"),
    ("single", "eager"),
    ("ddp", "hand_ddp"),
    ("single", "lightning"),
    ("ddp", "lightning"),
]


def _fresh(devices: list[torch.device]) -> None:
    gc.collect()
    private.clear_blas_workspaces()
    torch.cuda.empty_cache()
    for device in set(devices) - {CPU}:
        torch.cuda.reset_peak_memory_stats(device)


@dataclass(frozen=True)
class _Heat:
    contestant: Contestant
    workload: Workload
    devices: list[torch.device]
    watch: Stopwatch
    port: int = 0

    def run(self, world: World) -> Result:
        precision = "bf16" if self.devices[0].type == "cuda" else "fp32"
        config = self.workload.config(f"trainer.precision={precision}", *self.contestant.overrides)
        watch = replace(self.watch, devices=self.devices if world.size == 1 else [self.devices[world.rank]])
        if self.contestant.peer is None:
            return product.timed(config, self.devices, watch, world)
        return self.contestant.peer(build_parts(config), watch, world)

    def __call__(self, rank: int, fail: Fail) -> Result:
        nccl = separate_gpus(self.devices)
        with joined(local_store(self.port), rank, len(self.devices), self.devices[rank], nccl) as world:
            return self.run(world)


def _measure(contestant: Contestant, workload: Workload, devices: list[torch.device], watch: Stopwatch) -> Result:
    devices = {"one": devices[:1], "all": devices, "ranks": list(dict.fromkeys(devices))}[contestant.devices]
    _fresh(devices)
    heat = _Heat(contestant, workload, devices, watch)
    if contestant.devices != "ranks":
        return heat.run(World())
    store = host_store()
    heat = replace(heat, port=store.port)
    return heat(0, print) if len(devices) == 1 else run_in_children(heat, len(devices))


def _mib(sizes: list[int]) -> str:
    return " ".join(f"{size / 2**20:,.0f}" for size in sizes) or "-"


def speed(name: str, workload: Workload, devices: list[torch.device], chosen: list[str], quick: bool) -> None:
    print(f"{'':20}{'loss':>8}{'step ms':>10}{'host ms':>10}  reserved MiB, allocated MiB")
    results: dict[str, Result] = {}
    for label in chosen:
        contestant, batchnorm = CONTESTANTS[label], name == "resnet"
        if (contestant.needs_gpu and devices[0] == CPU) or (label.endswith("_local") and not batchnorm):
            continue
        if label == "lightning" and not importlib.util.find_spec("lightning"):
            print(f"{label:20}not installed")
            continue
        if batchnorm and label in ("balanced_no_graphs", "balanced_compiled", "compile"):
            continue  # whole-batch BatchNorm allows no graph, and cuts a compiled model at every layer
        expected = results["eager"].loss if "eager" in results and (contestant.whole_batch or not batchnorm) else None
        watch = Stopwatch(devices, expected)
        if quick or (contestant.devices == "all" and contestant.peer):  # slow, and with no meter to wait for
            watch = replace(watch, start=CHECKED_STEPS + 1, window=3)
        got = results[label] = _measure(contestant, workload, devices, watch)
        figures = f"{got.loss:8.4f}{got.step_ms:10.2f}{got.host_ms:10.2f}  {_mib(got.reserved)}, {_mib(got.allocated)}"
        print(f"{label:20}{figures}", flush=True)
    for a, b in RATIOS:
        if a in results and b in results:
            print(f"  time of {a} over {b}: {results[a].step_ms / results[b].step_ms:.2f}")


def memory(workload: Workload, devices: list[torch.device]) -> None:
    """In fp32. The cap is `dp`'s peak, and the largest batch is run, not predicted."""

    def peaks(strategy: str, batch: int) -> list[int]:
        _fresh(devices)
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
    for name, workload in (QUICK if options.quick else FULL).items():
        if name in options.workloads:
            devices = gpus if len(gpus) > 1 else (gpus or [CPU]) * workload.virtual_devices
            kind = "virtual devices" if is_virtual(devices) else "separate GPUs"
            print(f"\n{name}: {len(devices)} {kind} on {hardware_name(devices[0])}, torch {torch.__version__}")
            speed(name, workload, devices, [label for label in CONTESTANTS if label in options.only], options.quick)
            if "memory" in options.only and name == "wide_output":
                memory(workload, devices)


if __name__ == "__main__":
    main()
