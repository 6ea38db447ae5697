"""What planning costs, and how close its split comes to the best one on an unequal pair."""

import logging
import time
from dataclasses import replace

import torch

from balanced.devices import CPU, all_gpus, hardware_name
from balanced.memory.planner import Curve, Device, plan
from balanced.strategies import BUILDERS
from balanced.training.config import Config
from balanced.training.layout import Layout, make_layout
from balanced.training.parts import build_parts
from balanced.training.planning import planned
from balanced.training.prepare import make_setup
from balanced.world import World
from benchmarks.workloads import FULL


def _planned(config: Config, devices: list[torch.device]) -> tuple[Layout, float]:
    parts, (layout, _) = build_parts(config), make_layout(config, devices)
    start = time.perf_counter()
    return planned(parts, layout, make_setup(parts, layout, World())), time.perf_counter() - start


def _step_ms(config: Config, layout: Layout) -> float:
    parts, times = build_parts(config), list[float]()
    strategy = BUILDERS["balanced"](replace(make_setup(parts, layout, World()), room=layout.room))
    batch = parts.train.batch(range(layout.batch_size))
    while len(times) < 12 and sum(times[4:]) < 0.5:
        start = time.perf_counter()
        strategy.train(batch, layout.batch_size)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    strategy.close()
    return 1e3 * min(times[3:])


def main() -> None:
    logging.getLogger("balanced").setLevel(logging.ERROR)
    curve = Curve(((1e9, 1e7),))
    many = [Device(2e9 + 1e6 * i, 1e9, curve, curve, row_s=1 + i % 3, pass_s=1) for i in range(1024)]
    start = time.perf_counter()
    plan(many, 65536, state=2e9)
    print(f"1,024 different devices are planned in {time.perf_counter() - start:.2f} s")
    if not (gpus := all_gpus()):
        return
    for name, workload in FULL.items():
        config = workload.config("parallel.gpu0_bsz=auto", "trainer.precision=bf16")
        print(f"{name} is planned in {_planned(config, gpus[:1] * workload.virtual_devices)[1]:.1f} s", flush=True)
    config = FULL["small"].config("parallel.gpu0_bsz=auto")
    layout, seconds = _planned(config, [gpus[0], CPU])
    print(f"small on {hardware_name(gpus[0])} and the CPU, fp32: {layout.split}, planned in {seconds:.1f} s")
    for share in None, 0, 1, 2, 4, 32:
        splitter = replace(layout.splitter, split=None if share is None else (64 - share, share))
        tried = layout if share is None else replace(layout, splitter=splitter)
        print(
            f"  {'planned' if share is None else 'searched':9}{tried.split!s:10}{_step_ms(config, tried):9.1f} ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
