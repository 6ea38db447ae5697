"""The names of a sweep's runs."""

import re

import pytest
from tensorboard.plugins.hparams import metadata

from balanced.cli.swept import name_suffix
from tests.training.test_tensorboard import read, session


@pytest.mark.parametrize(
    ("swept", "suffix"),
    [
        ({"optimizer.lr": "0.01", "model": "cnn"}, "_lr-0.01_model-cnn"),
        ({"a.lr": "1e+30", "b.lr": "-1e-05"}, "_a.lr-1e30_b.lr--1e-05"),
        ({"optimizer.lr": "0.0012345678912345"}, "_lr-0.00123457"),
        ({"optimizer.betas": "[0.9,0.99]"}, "_betas-0.9-0.99"),
        ({"data.path": "/long" * 99 + "/reviews.tsv"}, "_path-..-long-long-reviews.tsv"),
    ],
)
def test_a_name_shows_the_swept_values(swept, suffix):
    assert name_suffix(swept) == suffix


@pytest.mark.parametrize("value", ["../../up", "<img src=x>", "a\\b:*?\0\n", "${oc.env:HOME}", "中" * 300, "..", ""])
def test_any_text_makes_one_short_file_name(value):
    suffix = name_suffix({f"data.note{i}": value for i in range(40)})
    assert re.fullmatch(r"_note0[\w.-]+(?<!\.)", suffix) and len(suffix.encode()) <= 120


def test_groups_and_the_sweepers_params_are_swept_and_a_resume_remembers_them(cli, tmp_path):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    params = "{seed: 'range(3,4)', optimizer: 'choice(sgd)', model: 'cnn,mlp'}"
    (tmp_path / "mine/experiment/grid.yaml").write_text(
        f"# @package _global_\nhydra: {{sweeper: {{params: {params}}}}}"
    )
    fixed = "model=mlp", "parallel=single", "parallel.devices=[cpu]", "trainer.max_steps=1"
    assert cli("train", "-m", "--config-dir=mine", "experiment=grid", *fixed, "hydra.sweep.dir=sweep").status == 0
    folder = tmp_path / "sweep/0_single_seed-3_optimizer-sgd"
    assert cli("train", f"resume={folder}", "trainer.max_steps=2").status == 0

    content = (log := read(folder)).PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG]
    opening = [info.name for info in metadata.parse_experiment_plugin_data(content).hparam_infos if info.differs]
    assert opening == ["problem", "seed", "optimizer", "strategy", "split"]
    hparams = session(log)[0]
    assert (hparams["optimizer"], hparams["swept"], hparams["trainer.max_steps"]) == (
        "sgd",
        "seed=3 optimizer=sgd",
        "2",
    )
