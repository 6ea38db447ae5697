"""The files and commands of docs/own-parts.md, run as they are printed."""

import re
import shlex
import sys

import pytest
import torch

from tests.support import ROOT
from tests.support.scenarios import assert_same_state

PAGE = (ROOT / "docs" / "own-parts.md").read_text(encoding="utf-8")
FILES = dict(re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
POINTS, SERIES, BINARY = (shlex.split(line) for line in re.findall(r"```sh\nbalanced train (.*)\n```", PAGE))


@pytest.fixture(autouse=True)
def users_folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    yield
    for name in "points", "series", "binary", "noisy":
        sys.modules.pop(name, None)


def test_no_block_of_the_page_is_left_out():
    assert PAGE.count("```") == 2 * (len(FILES) + 3)


@pytest.mark.parametrize("command", [POINTS, SERIES, BINARY], ids=["model-data-optimizer", "dict-collate", "task"])
def test_documented_command_learns_the_same_under_each_strategy(train, command):
    command = [*command, "trainer.precision=fp64"]
    single = train(*command, "parallel=single")
    assert single.summary["val_accuracy"] > 0.8
    for strategy in (
        ["parallel=balanced", "parallel.gpu0_bsz=2"],
        ["parallel=dp"],
        ["parallel=ddp", "parallel.gpu0_bsz=2", "parallel.devices=[cpu,cpu]"],  # two rows pad to another length
    ):
        run = train(*command, *strategy)
        torch.testing.assert_close(run.weights, single.weights, rtol=0, atol=1e-8)
        assert run.summary["val_metrics"] == pytest.approx(single.summary["val_metrics"])


def test_a_metric_is_divided_by_its_own_count(train):
    run = train(*BINARY, "trainer.max_steps=1", "parallel.gpu0_bsz=2")
    series = sys.modules["series"]
    model, batch = series.Pooled(1), series.pad(series.samples(1, 50))
    model.load_state_dict(run.weights)
    found = model(batch["values"], batch["mask"])[batch["labels"] == 1] > 0
    assert found.any()
    assert run.summary["val_metrics"]["recall"] == pytest.approx(found.double().mean().item())


def test_workers_do_not_change_the_weights(train, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import torch, points\n"
        "class Points(points.Points):\n"
        "    def __getitem__(self, i):\n"
        "        x, y = super().__getitem__(i)\n"
        "        return x + torch.randn(4), y\n"
    )
    noisy = [*POINTS, "data.train._target_=noisy.Points"]
    alone = train(*noisy).weights
    torch.testing.assert_close(train(*noisy, "trainer.workers=2").weights, alone, rtol=0, atol=0)
    assert not torch.equal(train(*POINTS).weights["0.weight"], alone["0.weight"])


def test_a_scheduler_that_thaws_weights_reaches_every_device(train):
    common = "model=mlp", "trainer.precision=fp64", "trainer.max_steps=6", "scheduler=none"
    common += ("+scheduler._target_=tests.support.planted.Thaw",)
    assert_same_state(train(*common).weights, train(*common, "parallel=single").weights)
