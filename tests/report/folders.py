"""Run folders written without training, and readers of the report's files."""

import csv
import json

import yaml
from torch.utils.tensorboard import SummaryWriter

from balanced.report.rows import make_rows
from balanced.report.runs import find_runs, read_runs
from balanced.utils.run_folder import write_summary

MIB = 2**20
NOT_FINITE = "The loss is not finite (inf) at step 3, on data.train's samples 1, 2, 3, 5, 8, 13, 21. Lower the rate."


def make_run(folder, strategy="balanced", seed=0, settings=None, losses=(), **summary):
    """A run's folder, without the training."""
    config = {
        "seed": seed,
        "parallel": {"strategy": strategy, "gpu0_bsz": 2},
        "trainer": {"batch_size": 8},
        "model": {"_target_": "mine.Net", "width": 4},
        "data": {"train": {"_target_": "mine.Rows"}},
        "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1},
    }
    for key, value in (settings or {}).items():
        *path, last = key.split(".")
        node = config
        for part in path:
            node = node.setdefault(part, {})
        node[last] = value
    count = 1 if strategy == "single" else 2
    usual = {
        "status": "finished",
        "strategy": strategy,
        "virtual": False,
        "steps": 10,
        "accumulate": 1,
        "devices": ["cuda:0", "cuda:1"][:count],
        "hardware": ["A100"] * count,
        "split": [[8], [2, 6]][count - 1],
        "peak_bytes": [300 * MIB, 100 * MIB][:count],
        "imbalance": [1, 1.5][count - 1],
        "samples_per_s": 100.0,
        "val_loss": 0.5,
        "val_accuracy": 0.9,
        "train_samples": 80,
        "val_samples": 20,
        "memory_source": "allocator",
    }
    write_summary(folder, usual | summary)
    (folder / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    if losses:
        with SummaryWriter(str(folder)) as writer:
            for step, loss in enumerate(losses, 1):
                writer.add_scalar("train/loss", loss, step)
    return folder


def rows_of(folder):
    return make_rows(read_runs(find_runs(folder)))


def report(folder):
    return json.loads((folder / "report.json").read_text())


def lines_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
