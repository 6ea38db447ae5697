"""What the releases made public or stored. Their own code wrote the fixtures: never rewrite them."""

import copy
import importlib
import json
import logging
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import yaml
from hydra import compose, initialize_config_module
from hydra.utils import get_object
from torch import nn

from balanced import BalancedDataParallel, BalancedStep
from tests.support import FIXTURES, ROOT
from tests.support.scenarios import assert_same_state

TARGETS = [
    "balanced.WholeBatchLoss",
    "balanced.data.chat.Chats",
    "balanced.data.cifar.cifar10",
    "balanced.data.digits.Digits",
    "balanced.data.idx.fashion_mnist",
    "balanced.data.idx.mnist",
    "balanced.data.images.Images",
    "balanced.data.samplers.ByLength",
    "balanced.data.samplers.ClassBalanced",
    "balanced.data.sentences.Sentences",
    "balanced.data.text.corpus",
    "balanced.data.text.pydoc",
    "balanced.models.causal_lm.causal_lm",
    "balanced.models.cnn.CNN",
    "balanced.models.encoder.encoder",
    "balanced.models.lstm.LSTM",
    "balanced.models.mlp.MLP",
    "balanced.models.resnet.ResNet",
    "balanced.models.transformer.Transformer",
    "balanced.models.vision.classifier",
    "balanced.optim.schedules.warmup_cosine",
    "balanced.training.callbacks.csv_logger.CsvLogger",
    "balanced.training.callbacks.mlflow_logger.MlflowLogger",
    "balanced.training.callbacks.wandb_logger.WandbLogger",
    "balanced.training.contrastive.Contrastive",
    "balanced.training.language_tasks.CausalLM",
    "balanced.training.language_tasks.Seq2Seq",
    "balanced.training.numeric_tasks.Multilabel",
    "balanced.training.numeric_tasks.Regression",
    "balanced.training.tasks.Classification",
    "torch.optim.AdamW",
    "torch.optim.SGD",
    "torch.optim.lr_scheduler.CosineAnnealingLR",
    "torch.optim.lr_scheduler.OneCycleLR",
    "torch.optim.lr_scheduler.ReduceLROnPlateau",
]
TINY = "model=mlp", "model.width=4", "trainer.max_steps=1"


def test_an_interrupted_run_resumes_with_its_plan(train, tmp_path):
    """It had `gpu0_bsz=auto` and a memory limit, and was stopped after 3 of 6 steps in a folder that is gone."""
    folder = shutil.copytree(FIXTURES / "planned", tmp_path / "planned")
    before, settings = json.loads((folder / "summary.json").read_text()), (folder / "config.yaml").read_text()
    run = train(f"resume={folder}", folder=folder)
    assert "Planned" not in run.out and "Warning" not in run.err
    assert (before["steps"], run.summary["steps"], run.summary["status"]) == (3, 6, "finished")
    assert run.summary["split"] == [23, 30, 43] and run.summary["predicted_bytes"] == before["predicted_bytes"]
    assert_same_state(run.weights, torch.load(FIXTURES / "planned_model.pt", weights_only=True))
    now = yaml.safe_load((folder / "config.yaml").read_text())
    for key, then in yaml.safe_load(settings).items():
        assert then.items() <= now[key].items() if isinstance(then, dict) else then == now[key]


def test_a_stored_run_takes_a_setting_that_was_added_since(train, tmp_path):
    folder = shutil.copytree(FIXTURES / "planned", tmp_path / "planned")
    train(f"resume={folder}", "trainer.check=false", folder=folder)
    assert yaml.safe_load((folder / "config.yaml").read_text())["trainer"]["check"] is False


def test_a_checkpoint_without_its_frozen_weights_resumes_with_its_average_on_that_base_alone(train, tmp_path):
    stored = FIXTURES.with_name("format2")
    folder = shutil.copytree(stored / "adapted", tmp_path / "adapted")
    state = torch.load(folder / "checkpoints/step_00000003.pt", weights_only=True)
    assert (state["format"], list(state["model"]), list(state["frozen"])) == (2, ["down", "up"], ["base"])
    train(f"resume={folder}", "+model.scale=2.0", folder=folder, ok=False).refused("base differs")
    run = train(f"resume={folder}", folder=folder)
    assert_same_state(run.weights, torch.load(stored / "adapted_model.pt", weights_only=True))


def test_a_pickled_wrapper_loads_and_trains_as_its_module():
    net = torch.load(FIXTURES / "wrapper.pt", weights_only=False)  # a whole module, and a file of our own
    assert type(net) is BalancedDataParallel and (net.gpu0_bsz, len(net.device_ids)) == (1, 3)
    bare, x = copy.deepcopy(net.module), torch.randn(7, 4, generator=torch.Generator().manual_seed(0)).double()
    net.load_state_dict(bare.state_dict())  # through the hook that the pickle names
    for model in net, bare:
        model(x).sin().sum().backward()
    assert_same_state(net.module.state_dict(), bare.state_dict())
    gradients = ([weight.grad for weight in model.parameters()] for model in (net, bare))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-9)


def test_a_step_state_loads_and_goes_on_as_a_plain_loop():
    def make():
        layers = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Identity(), nn.Identity(), nn.Linear(16, 3))
        return nn.ModuleDict({"layers": layers}).double()

    def loss(model, shard):
        return F.cross_entropy(model.layers(shard[0]), shard[1], reduction="sum"), len(shard[1])

    x = torch.randn(16, 6, generator=torch.Generator().manual_seed(0)).double()
    batch, step = (x, x[:, :3].argmax(1)), BalancedStep(make(), loss, torch.optim.AdamW, ["cpu"] * 3)
    step.load_state_dict(torch.load(FIXTURES / "step_state.pt", weights_only=True))
    step(batch)

    state, model = torch.load(FIXTURES / "step_state.pt", weights_only=True), make()
    optimizer = torch.optim.AdamW(model.parameters())
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    (loss(model, batch)[0] / 16).backward()
    optimizer.step()
    assert_same_state(step.module.state_dict(), model.state_dict())


@pytest.mark.parametrize("target", TARGETS)
def test_every_stored_target_resolves(target):
    assert callable(get_object(target))


@pytest.mark.parametrize(
    "name",
    [
        *(f"balanced:{name}" for name in ("BalancedDataParallel", "BalancedStep", "WholeBatchLoss", "along", "whole")),
        *("balanced.data.text:corpus", "balanced.cli:main"),
    ],
)
def test_the_imports(name):
    module, _, attribute = name.partition(":")
    assert callable(getattr(importlib.import_module(module), attribute))


def test_the_configs_compose_as_a_package():
    with initialize_config_module("balanced.conf", version_base="1.3"):
        assert compose("config", ["model=mlp"]).model._target_ == "balanced.models.mlp.MLP"


def test_the_resolvers_name_a_folder_and_the_logger_is_balanced(cli, tmp_path, monkeypatch):
    layout = "parallel.devices=[cpu,cpu]", "parallel.gpu0_bsz=2"
    monkeypatch.setattr(logging.getLogger("balanced"), "filters", [lambda record: heard.append(record) or True])
    heard = []
    for _ in range(2):
        assert cli("train", *TINY, *layout, "hydra.run.dir='runs/${run_label:}/${unique:}'").status == 0
    assert len(list(tmp_path.glob("runs/balanced_gpu0-2/*/model.pt"))) == 2
    assert any("Finished" in record.getMessage() for record in heard)


def test_the_library_loads_neither_hydra_nor_tensorboard():
    program = (
        "import sys; from balanced import BalancedDataParallel, BalancedStep, along, whole\n"
        "print(sorted({name.partition('.')[0] for name in sys.modules} & {'hydra', 'omegaconf', 'tensorboard'}))"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr
