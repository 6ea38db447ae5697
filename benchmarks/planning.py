"""What planning costs, and how close its split comes to the best one on an unequal pair."""

import argparse
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from balanced.comm.world import World
from balanced.core.devices import CPU, all_gpus, hardware_name, synchronize
from balanced.memory.solver import Curve, Device, plan
from balanced.strategies import BUILDERS
from balanced.training.build import build_parts
from balanced.training.config import Config
from balanced.training.layout import Layout, make_layout
from balanced.training.planning import planned
from balanced.training.strategy_setup import make_setup
from benchmarks.workloads import FULL, QUICK, Workload

_STEPS, _SLOW_S = 16, 0.1


def _planned(config: Config, devices: list[torch.device]) -> tuple[Layout, float]:
    parts, (layout, _) = build_parts(config), make_layout(config, devices)
    start = time.perf_counter()
    return planned(parts, layout, make_setup(parts, layout, World())), time.perf_counter() - start


def _step_ms(config: Config, layout: Layout) -> float:
    """The quickest step. Slow splits get only four: there the CPU sets the pace, and it needs no warming up."""
    parts, times = build_parts(config), list[float]()
    strategy = BUILDERS["balanced"](replace(make_setup(parts, layout, World()), state_split=layout.state_split))
    batch = parts.train.batch(range(layout.batch_size))
    while len(times) < 4 or (len(times) < _STEPS and min(times) < _SLOW_S):
        start = time.perf_counter()
        strategy.train(batch, layout.batch_size)
        synchronize(layout.devices)
        times.append(time.perf_counter() - start)
    strategy.close()
    return 1e3 * min(times)


def _many_devices() -> None:
    curve = Curve(((1e9, 1e7),))
    many = [Device(2e9 + 1e6 * i, 1e9, curve, curve, row_s=1 + i % 3, pass_s=1) for i in range(1024)]
    start = time.perf_counter()
    plan(many, 65536, state=2e9)
    print(f"1,024 different devices are planned in {time.perf_counter() - start:.2f} s", flush=True)


def _pair(name: str, workload: Workload, device: torch.device) -> None:
    config, batch = workload.config("parallel.gpu0_bsz=auto"), workload.batch
    layout, seconds = _planned(config, [device, CPU])
    print(f"{name} on {hardware_name(device)} and the CPU, fp32: {layout.split}, planned in {seconds:.1f} s")
    chosen, even, times = layout.split[1], batch // 2, {}
    for share in sorted({0, 1, 2, 4, max(chosen - 1, 0), chosen, min(chosen + 1, batch), even}):
        splitter = replace(layout.splitter, split=(batch - share, share))
        times[share] = _step_ms(config, replace(layout, splitter=splitter))
        print(f"  {[batch - share, share]!s:10}{times[share]:9.1f} ms{'  planned' * (share == chosen)}", flush=True)
    print(f"  time of the planned split over the best searched: {times[chosen] / min(times.values()):.2f}")
    print(f"  time of the even split over the planned: {times[even] / times[chosen]:.2f}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.planning", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny models on the CPU: shows that it runs, not how fast")
    quick = parser.parse_args(arguments).quick
    logging.getLogger("balanced").setLevel(logging.ERROR)
    _many_devices()
    if not (devices := [CPU] if quick else all_gpus()[:1]):
        parser.error("the rest needs a GPU: use --quick")
    workloads = QUICK if quick else FULL
    for name, workload in workloads.items():
        config = workload.config("parallel.gpu0_bsz=auto", f"trainer.precision={'fp32' if quick else 'bf16'}")
        seconds = _planned(config, devices * workload.virtual_devices)[1]
        print(f"{name} is planned in {seconds:.1f} s for {workload.virtual_devices} virtual devices", flush=True)
    _pair(*next(iter(workloads.items())), devices[0])


if __name__ == "__main__":
    main()
