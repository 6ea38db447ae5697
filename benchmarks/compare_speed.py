"""How long `balanced compare` takes over many runs, start-up included.

It trains one real run and copies it with other settings. Each copy is a row of its own, which is the slow case.
"""

import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml


def timed(*arguments: str) -> str:
    """The processor time too: on a busy machine, the rest is waiting for a core."""
    start, used = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run(
        [sys.executable, "-m", "balanced", *arguments],
        cwd=Path(__file__).parent.parent,
        check=True,
        stdout=subprocess.DEVNULL,
    )
    return f"{time.perf_counter() - start:.1f} s ({sum(os.times()[2:4]) - used:.1f} s of CPU)"


def copy_run(source: Path, sweep: Path, count: int) -> None:
    config = yaml.safe_load((source / "config.yaml").read_text())
    for number in range(count):
        folder = shutil.copytree(source, sweep / str(number), ignore=shutil.ignore_patterns("*.pt"))
        config["optimizer"]["lr"] = (number + 1) / 10_000
        (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--points", type=int, default=1000, help="logged steps in each run")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run, sweep = Path(scratch, "run"), Path(scratch, "sweep")
        length = "trainer.epochs=null", f"trainer.max_steps={given.points}", "trainer.log_every=1"
        timed("train", "model=mlp", "parallel.devices=[cpu,cpu,cpu,cpu]", *length, f"hydra.run.dir='{run}'")
        copy_run(run, sweep, given.runs)
        seconds = ", ".join(timed("compare", str(sweep)) for _ in range(3))
        size = (sweep / "report.html").stat().st_size / 1e6
    print(f"{given.runs} runs of {given.points} points: {seconds}; the page has {size:.1f} MB")
    print(f"on {os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}")


if __name__ == "__main__":
    main()
