"""Is memory flat over 5,000 steps, and over a sweep of 20 jobs? Linux only.

python -m tests.soak.host_memory [--gpu] [--steps 5000] [--jobs 20] [overrides]
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

from tests.support.planted import job
from tests.support.processes import ChildRun

ALLOWED_MIB = 8
WARM_STEPS, WARM_JOBS = 250, 2


def resident(pids):
    pages = {pid: int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids}
    return {f"process {pid}": count * os.sysconf("SC_PAGE_SIZE") / 2**20 for pid, count in pages.items()}


def card(gpu):
    """The driver's figure, which counts every process, so nothing else may use the GPU meanwhile."""
    if not gpu:
        return {}
    free, total = torch.cuda.mem_get_info(0)
    return {"GPU 0": (total - free) / 2**20}


def growth(name, run, position, first, last, read):
    """The largest growth of what `read` gives, from position `first`, when the run has warmed up, to `last`."""
    readings = {}
    with run:
        while run.process.is_alive():
            with suppress(OSError):
                if (now := position()) not in readings and first <= now <= last:
                    readings[now] = read()
            time.sleep(0.05)
        assert run.wait() == 0, run.output
    assert len(readings) > 1, f"{name}: too few to compare"
    start, end = readings[min(readings)], readings[max(readings)]
    both = {key: (start[key], end[key]) for key in start if key in end}
    figures = ", ".join(f"{key} {a:.1f} to {b:.1f} MiB" for key, (a, b) in both.items())
    print(f"{name} {min(readings)} to {max(readings)}: {figures}", flush=True)
    return max(b - a for a, b in both.values())


def main(root, gpu, steps, jobs, overrides):
    def step():
        return max((int(path.stem[5:]) for path in long.folder.glob("checkpoints/step_*.pt")), default=0)

    def begun():
        """A job's settings are written after the last job's process has gone, and before its own starts."""
        return len(list(root.glob("sweep/*/config.yaml")))

    if gpu:
        print(f"Before: GPU 0 {card(gpu)['GPU 0']:.1f} MiB, with this script's own context", flush=True)
    common = f"parallel.devices={'[0,0]' if gpu else '[cpu,cpu]'}", *overrides
    length = "trainer.epochs=null", f"trainer.max_steps={steps + WARM_STEPS}", f"trainer.checkpoint_every={WARM_STEPS}"
    over_steps = over_jobs = 0
    if steps:
        long = ChildRun(root / "long", *job(*common, *length, "data.train.count=4000", dropout=0.5, norm=True))
        over_steps = growth("Steps", long, step, WARM_STEPS, steps, lambda: resident(long.members()) | card(gpu))
    if jobs:
        sweep = ChildRun(root / "sweep", "-m", *job(*common, f"seed=range({jobs})", f"hydra.sweep.dir={root}/sweep"))
        over_jobs = growth("Jobs", sweep, begun, WARM_JOBS, jobs, lambda: resident([sweep.process.pid]) | card(gpu))
    return max(over_steps, over_jobs) > ALLOWED_MIB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpu", action="store_true", help="train on GPU 0, and watch its memory too")
    parser.add_argument("--steps", type=int, default=5000, help="0 leaves that part out")
    parser.add_argument("--jobs", type=int, default=20, help="0 leaves that part out")
    parser.add_argument("overrides", nargs="*")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), **vars(parser.parse_args())))
