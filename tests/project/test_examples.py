"""The scripts of examples/: each learns, and prints what it would on one device."""

import re
import runpy
from functools import partial

import pytest
import torch

import balanced
from tests.support import ROOT

# What each must reach, by the last figure that it prints.
GOALS = {
    "wrapper": lambda x: x > 0.9,
    "language_model": lambda x: x < 1.2,
    "step": lambda x: x > 0.9,
    "contrastive": lambda x: x > 0.5,
}
CALLBACKS = ["generate_text"]  # run by tests/training/test_finetuning.py


@pytest.fixture(autouse=True)
def fp64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_no_example_is_left_out():
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == {*GOALS, *CALLBACKS}


@pytest.mark.parametrize("name", GOALS)
def test_example_learns_as_on_one_device(name, capsys, monkeypatch):
    def figures():
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return [float(figure) for figure in re.findall(r"\d+\.\d+", capsys.readouterr().out)]

    split = figures()
    assert GOALS[name](split[-1]), split
    wrapper = balanced.BalancedDataParallel
    monkeypatch.setattr(
        balanced, "BalancedDataParallel", lambda cap, module, devices, **more: wrapper(cap, module, devices[:1], **more)
    )
    monkeypatch.setattr(balanced, "BalancedStep", partial(balanced.BalancedStep, devices=1))
    assert split == pytest.approx(figures(), abs=2e-3)
