"""Kill a run with SIGKILL at random moments, resume it, and compare its bits with an uninterrupted run's.

python -m tests.soak.fault_injection --kills 50 [--seed 0] [overrides]
"""

import argparse
import json
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch

from tests.support.planted import job
from tests.support.processes import ChildRun

SETTINGS = "parallel.devices=[cpu,cpu]", "parallel.gpu0_bsz=5", "trainer.checkpoint_every=1", "data.train.noise=0.1"
PARTIAL = "checkpoints/.*.partial"


def _outcome(folder):
    summary = json.loads((folder / "summary.json").read_text())
    weights = torch.load(folder / "model.pt", weights_only=True)
    return (
        [summary[key] for key in ("status", "steps", "train_loss", "val_loss")],
        {key: value.numpy().tobytes() for key, value in weights.items()},
    )


def _kill(folder, overrides, delay, in_write):
    """Whether the kill came before the run was over."""
    with ChildRun(folder, *overrides) as run:
        run.wait_for("config.yaml")
        time.sleep(delay)
        while in_write and run.process.is_alive() and not any(folder.glob(PARTIAL)):
            pass
        with suppress(ProcessLookupError):
            run.signal_all(signal.SIGKILL)  # the ranks too, or they would finish their write
        return run.wait() == -signal.SIGKILL and (not in_write or any(folder.glob(PARTIAL)))


def inject(root, kills, seed, overrides=()):
    """Counts of where the kills fell. Every other one waits for a checkpoint write."""
    overrides, rng, counts = job(*SETTINGS, *overrides, dropout=0.5, norm=True), random.Random(seed), Counter()
    with ChildRun(root / "whole", *overrides) as whole:
        whole.wait_for("config.yaml")
        start = time.monotonic()
        assert whole.wait() == 0, whole.output
        seconds = time.monotonic() - start
    for attempt in range(20 * kills):
        folder = root / f"killed{attempt}"
        if not _kill(folder, overrides, rng.uniform(0, seconds), in_write=counts["kills"] % 2):
            seconds *= 0.95  # the timed run may have been a slow one
            continue
        counts["kills"] += 1
        counts["in a checkpoint write"] += any(folder.glob(PARTIAL))
        counts["before the first checkpoint"] += not any(folder.glob("checkpoints/*.pt"))
        with ChildRun(folder, f"resume={folder}") as resumed:
            assert resumed.wait() == 0 and "damaged" not in resumed.output, resumed.output
        assert _outcome(folder) == _outcome(whole.folder), f"{folder} differs from the uninterrupted run"
        assert not any(folder.glob(PARTIAL))
        if counts["kills"] == kills:
            return counts
    raise AssertionError(f"only {counts['kills']} kills came before the run was over")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print("Every resume had the same bits:", dict(inject(Path(scratch), **vars(options))))
