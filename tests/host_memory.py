"""Is host memory flat over 5,000 steps, and over a sweep of 20 jobs? Linux only.

python tests/host_memory.py [overrides]
"""

import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from planted import job
from processes import Apart

ALLOWED_MIB = 8


def resident_mib(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def growth(name, run, position, first, last, pids):
    """Each process's resident memory, from position `first`, when it has warmed up, to `last`."""
    readings = {}
    with run:
        while run.process.is_alive():
            with suppress(OSError):
                if (now := position()) not in readings and first <= now <= last:
                    readings[now] = {pid: resident_mib(pid) for pid in pids()}
            time.sleep(0.05)
        assert run.wait() == 0, run.output
    start, end = readings[min(readings)], readings[max(readings)]
    both = [(start[pid], end[pid]) for pid in start if pid in end]
    print(f"{name} {min(readings)} to {max(readings)}:", ", ".join(f"{a:.1f} to {b:.1f} MiB" for a, b in both))
    return max(b - a for a, b in both)


def main(root, overrides):
    def step():
        return max((int(path.stem[5:]) for path in long.folder.glob("checkpoints/step_*.pt")), default=0)

    def jobs():
        return len(list(root.glob("sweep/*/config.yaml")))

    common = "parallel.devices=[cpu,cpu]", *overrides
    length = "trainer.epochs=null", "trainer.max_steps=5250", "trainer.checkpoint_every=250", "data.train.count=4000"
    long = Apart(root / "long", *job(*common, *length, dropout=0.5, norm=True))
    over_steps = growth("Steps", long, step, 250, 5000, long.members)
    sweep = Apart(root / "sweep", "-m", *job(*common, "seed=range(20)", f"hydra.sweep.dir={root}/sweep"))
    over_jobs = growth("Jobs", sweep, jobs, 2, 20, lambda: [sweep.process.pid])
    return max(over_steps, over_jobs) > ALLOWED_MIB


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch), sys.argv[1:]))
