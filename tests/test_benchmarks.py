import subprocess
import sys

import pytest
from conftest import ROOT

from benchmarks.timing import Stopwatch


def test_the_quick_mode_runs():
    done = subprocess.run([sys.executable, "-m", "benchmarks", "--quick"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for text in ("virtual devices", "time of ddp over hand_ddp", "largest batch"))


def test_a_loss_that_disagrees_stops_the_benchmark():
    with pytest.raises(RuntimeError, match="disagree"):
        Stopwatch([], expected_loss=2.0).check(2.1)
