import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from balanced.cli import main

# The models are tiny and the tests run side by side: threads would only spin.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        for marker, needed in ("gpu", 1), ("two_gpus", 2):
            if item.get_closest_marker(marker) and torch.cuda.device_count() < needed:
                item.add_marker(pytest.mark.skip(reason=f"needs {needed} GPU(s)"))


@dataclass
class Result:
    status: int
    out: str
    err: str
    folder: Path | None = None

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def weights(self):
        return torch.load(self.folder / "model.pt", weights_only=True)

    def predicted_within(self, tolerance):
        """Every device's predicted peak is that close to its measured one. `pytest -rP` shows the errors."""
        predicted, measured = self.summary["predicted_bytes"], self.summary["peak_bytes"]
        print([f"{p / m - 1:+.1%}" for p, m in zip(predicted, measured, strict=True)])
        assert predicted == pytest.approx(measured, rel=tolerance)

    def refused(self, *words):
        """It failed with one message that holds all the words, and no traceback."""
        assert self.status != 0
        assert "Traceback" not in self.err and len(re.findall(r"^Error: ", self.err, re.M)) == 1, self.err
        for word in words:
            assert word in self.err, self.err


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Run a `balanced` command in this process, in an empty folder. Child processes' output is not captured."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["balanced"])

    def run(*arguments):
        capfd.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code or 0
        return Result(status, *capfd.readouterr())

    return run


@pytest.fixture
def train(cli, tmp_path):
    """One run in a new folder, on CPU devices unless told otherwise. It must succeed unless `ok=False`."""
    count = 0

    def run(*overrides, ok=True, folder=None):
        nonlocal count
        count += 1
        folder = folder or tmp_path / f"run{count}"
        told = any(str(o).startswith(("parallel.devices", "resume")) for o in overrides)
        devices = [] if told else [f"parallel.devices=[{'cpu' if 'parallel=single' in overrides else 'cpu,cpu,cpu'}]"]
        result = cli("train", *overrides, *devices, f"hydra.run.dir={folder}")
        result.folder = folder
        assert not ok or result.status == 0, result.err
        return result

    return run
