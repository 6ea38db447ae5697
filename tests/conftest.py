"""Fixtures that run `balanced` commands, and the skipping of tests that need GPUs."""

import gc
import json
import logging
import math
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from balanced.cli import main
from balanced.training import throughput
from balanced.training.checkpoint import fingerprint

# The models are tiny and the tests run side by side: threads would only spin.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        for marker, needed in ("gpu", 1), ("two_gpus", 2):
            if item.get_closest_marker(marker) and torch.cuda.device_count() < needed:
                item.add_marker(pytest.mark.skip(reason=f"needs {needed} GPU(s)"))


@pytest.fixture(autouse=True)
def quick_garbage_collection(request):
    """Planning collects garbage, which takes seconds once many libraries are imported. Frozen objects are skipped."""
    if not request.node.get_closest_marker("gpu"):  # what is frozen could hold on to GPU memory
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def fingerprints_by_count(monkeypatch):
    """A data set's fingerprint takes as many samples as it can load in a time. Here it takes 64, on any machine."""
    monkeypatch.setattr(fingerprint, "_MOST", 64)
    monkeypatch.setattr(fingerprint, "_SECONDS", math.inf)


@pytest.fixture(autouse=True)
def no_closed_log_streams():
    """A library that is first imported in a test logs to that test's captured stderr, which is closed after it."""
    for logger in list(logging.root.manager.loggerDict.values()):
        for handler in list(getattr(logger, "handlers", ())):
            if type(handler) is logging.StreamHandler and getattr(handler.stream, "closed", False):
                logger.removeHandler(handler)
                logger.addHandler(logging.StreamHandler(sys.__stderr__))


@pytest.fixture
def clock(monkeypatch):
    """The clock by which a run measures its speed. It stands still until the test adds to `now`."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(throughput, "time", clock)
    return clock


@dataclass
class Result:
    """What a command returned and printed, and for a run its folder."""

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
