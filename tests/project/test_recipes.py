"""The files and commands of the pages on callbacks and evaluation, run as they are printed."""

import json
import re
import shlex
import sys

import pytest

from tests.support import ROOT
from tests.training.test_resume import curve


@pytest.fixture
def follow(cli, tmp_path):
    """Writes a page's files and runs its commands. Returns each command's result, a run's with its folder."""

    def run(name):
        page = (ROOT / "docs" / name).read_text(encoding="utf-8")
        files = re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", page, re.DOTALL)
        blocks = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
        assert page.count("```") == 2 * (len(files) + len(blocks))
        for path, text in files:
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        results = []
        for number, line in enumerate("".join(blocks).splitlines()):
            words = shlex.split(line)[1:]
            if words[0] == "train":
                words[1:1] = "model=mlp", "parallel.devices=[cpu,cpu]", "trainer.epochs=2", f"hydra.run.dir={number}"
            results.append(result := cli(*words))
            assert result.status == 0, result.err
            if words[0] == "train":
                result.folder = tmp_path / [word for word in words if "run.dir" in word][-1].partition("=")[2]
        return results

    yield run
    for module in "warm_start", "noisy":
        sys.modules.pop(module, None)


def test_callbacks(follow):
    patient, averaged, warm = follow("callbacks.md")
    assert patient.summary["stopped_by"] == "trainer.patience" and patient.summary["val_accuracy"] > 0.9
    assert averaged.summary["val_accuracy"] > 0.8 and warm.summary["val_accuracy"] > 0.8
    assert curve(warm.folder, "schedule/label_smoothing")[22] == (23, pytest.approx(0.1))
    assert not any(run.err for run in (patient, averaged, warm))


def test_evaluation(follow, tmp_path):
    first, on_val, _, by_f1, _, new_head = follow("evaluation.md")
    assert f"{first.summary['monitor_best']:.4f}" in on_val.out
    lines = [json.loads(line) for line in (tmp_path / "predictions.jsonl").read_text().splitlines()]
    right = sum(line["prediction"] == line["target"] for line in lines)
    assert right / len(lines) == pytest.approx(first.summary["monitor_best"])
    assert by_f1.summary["monitor"] == "f1" and by_f1.summary["val_metrics"]["auroc"] > 0.95
    on_test = json.loads((first.folder / "eval.json").read_text())
    assert on_test["data"] == "data.test" and on_test["metrics"]["accuracy"] < first.summary["monitor_best"]
    assert "[10] there, [12] here" in new_head.err
