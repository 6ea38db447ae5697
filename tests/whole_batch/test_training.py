"""`task=contrastive`, and a `WholeBatchLoss` of one's own, through the commands."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.utils.data import TensorDataset

from balanced import WholeBatchLoss
from balanced.training import contrastive
from balanced.training.contrastive import Contrastive
from balanced.utils import torch_internals
from balanced.utils.errors import RunError
from balanced.whole_batch import schedule
from tests.project.test_recipes import follow  # noqa: F401
from tests.support import sharded
from tests.support.coupled import Towers, captions, clip_loss, embed, info_nce, pairs, tiny_clip
from tests.support.cpu_graphs import RecordedGraph, graphs_on_the_cpu, trainer_uses_graphs
from tests.support.scenarios import assert_same_state

HERE = "tests.whole_batch.test_training"


def dataset(rows):
    return TensorDataset(*pairs(rows, torch.Generator().manual_seed(rows)))


class Wide(Towers):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Linear(5, 2048), nn.Tanh(), nn.Linear(2048, 4))


class Block(nn.Sequential):
    calls = 0

    def __init__(self):
        super().__init__(nn.Linear(5, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.3))

    def forward(self, x):
        Block.calls += 1
        return super().forward(x)


class Deep(Towers):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(Block(), Block(), nn.Linear(5, 4))


class FailsInValidation(Towers):
    def forward(self, images, texts):
        if not self.training and torch.distributed.get_rank() == 1:
            raise KeyError("planted")
        return super().forward(images, texts)


def job(*more, model="tests.support.coupled.Towers", rows=29, batch=12):
    data = f"{{train:{{_target_:{HERE}.dataset,rows:{rows}}},val:{{_target_:{HERE}.dataset,rows:17}}}}"
    parts = "~model", f"+model={{_target_:{model}}}", "~data", f"+data={data}", "task=contrastive"
    settings = f"trainer.batch_size={batch}", "trainer.epochs=1", "trainer.shuffle=false", "trainer.precision=fp64"
    return *parts, *settings, "optimizer=sgd", "scheduler=none", *more


def plain_loop(result, rows=29):
    """The run's weights and validation loss, with no code of the project."""
    settings = yaml.safe_load((result.folder / "config.yaml").read_text())["optimizer"]
    torch.manual_seed(0)
    model = Towers().double()
    optimizer = torch.optim.SGD(model.parameters(), **{k: v for k, v in settings.items() if k[0] != "_"})

    def loss(batch):
        return clip_loss(model, [F.normalize(side) for side in embed(model, batch)])[0]

    for start in range(0, rows, 12):
        optimizer.zero_grad()
        batch = dataset(rows)[start : start + 12]
        (loss(batch) / len(batch[0])).backward()
        optimizer.step()
    return model, sum(loss(dataset(17)[start : start + 12]).item() for start in (0, 12)) / 17


COSINE = "+metrics.cosine={_target_:torchmetrics.CosineSimilarity,reduction:mean}"


@pytest.mark.parametrize(
    "settings",
    [
        ["parallel=single"],
        ["parallel=dp", "trainer.accumulate=2"],
        ["parallel=balanced_gather", "parallel.gpu0_bsz=0"],
        ["parallel=balanced", "parallel.split=[3,0,9]", "trainer.accumulate=3"],
        ["parallel=ddp", "parallel.devices=[cpu,cpu]", "parallel.gpu0_bsz=2", "trainer.accumulate=2"],
        ["parallel=fsdp", "parallel.devices=[cpu,cpu]", "parallel.gpu0_bsz=2"],
    ],
    ids=lambda settings: settings[0],
)
def test_a_run_equals_a_plain_loop_and_warns_of_nothing(train, settings):
    result = train(*job(*settings, COSINE))
    model, loss = plain_loop(result)
    assert_same_state(result.weights, model.state_dict())
    assert result.summary["val_loss"] == pytest.approx(loss, rel=1e-9)
    cosine = F.cosine_similarity(*embed(model, dataset(17)[:])).mean().item()
    assert result.summary["val_metrics"]["cosine"] == pytest.approx(cosine, rel=1e-5)
    assert not result.err and "could not" not in result.out


def test_a_run_with_graphs_equals_a_plain_loop(train):
    before = RecordedGraph.replays
    with graphs_on_the_cpu(), trainer_uses_graphs():
        result = train(
            *job("parallel.devices=[cpu,cpu]", "parallel.graphs=true", "parallel.recover=false", COSINE, rows=65)
        )
    model, loss = plain_loop(result, 65)
    assert_same_state(result.weights, model.state_dict())
    assert result.summary["val_loss"] == pytest.approx(loss, rel=1e-9) and "cosine" in result.summary["val_metrics"]
    assert RecordedGraph.replays > before


STRATEGIES = [
    "balanced",
    *(pytest.param(each, marks=pytest.mark.slow) for each in ("single", "balanced_gather", "ddp", "fsdp")),
]


def deep(strategy, *more):
    devices = "[cpu]" if strategy == "single" else "[cpu,cpu]"
    return job(f"parallel={strategy}", f"parallel.devices={devices}", *more, model=f"{HERE}.Deep", rows=32)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_resume_with_dropout_and_batchnorm_gives_the_same_bits(train, strategy):
    whole = train(*deep(strategy, "trainer.accumulate=2", "trainer.checkpoint_every=2"))
    cut = shutil.copytree(whole.folder, whole.folder.with_name("cut"))
    for name in "model.pt", "checkpoints/step_00000003.pt":
        (cut / name).unlink()
    assert_same_state(train(f"resume={cut}", folder=cut).weights, whole.weights, 0)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_recomputed_blocks_change_nothing(train, strategy, accumulate):
    results, calls = [], []
    for recompute in "false", "true":
        Block.calls = 0
        results.append(train(*deep(strategy, f"trainer.accumulate={accumulate}", f"parallel.recompute={recompute}")))
        calls.append(Block.calls)
    assert_same_state(results[1].weights, results[0].weights)
    assert not results[1].err and (strategy in ("ddp", "fsdp") or calls[1] > calls[0])


@pytest.mark.slow
def test_compiled_passes_draw_the_same_masks(train, monkeypatch):
    """A second pass that differs would warn. The meter keeps the first four steps eager."""
    monkeypatch.setattr(schedule, "_EVERY", 1)
    before = torch_internals.graphs_compiled()
    result = train(
        *job("trainer.compile=true", "trainer.accumulate=2", "parallel=single", "+model.dropout=0.5", rows=84)
    )
    assert not result.err and torch_internals.graphs_compiled() > before


def test_eval_and_predict(train, cli, tmp_path):
    result = train(*job("trainer.accumulate=2"))
    model, loss = plain_loop(result)
    assert cli("eval", result.folder).status == cli("predict", result.folder, "--out", "out.jsonl").status == 0
    assert json.loads((result.folder / "eval.json").read_text())["metrics"]["loss"] == pytest.approx(loss)
    found = [json.loads(line)["similarity"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert found == pytest.approx(F.cosine_similarity(*embed(model, dataset(17)[:])).tolist())


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_an_error_in_one_rank_s_validation_ends_the_run_with_a_checkpoint(train, strategy):
    settings = f"parallel={strategy}", "parallel.devices=[cpu,cpu]"
    result = train(*job(*settings, model=f"{HERE}.FailsInValidation"), ok=False)
    assert result.status and "KeyError: 'planted'" in result.err
    assert (result.folder / "checkpoints" / "step_00000003.pt").exists()


@pytest.mark.parametrize("strategy", ["balanced", "balanced_gather"])
def test_balanced_check(cli, strategy):
    settings = f"parallel={strategy}", "parallel.devices=[cpu,cpu,cpu]", "parallel.gpu0_bsz=2", "trainer.accumulate=2"
    result = cli("check", *job(*settings))
    assert result.status == 0 and "2, 5, 5 on the devices, and 12 on one" in result.out and not result.err


def test_balanced_check_blames_batchnorm_and_not_the_loss(cli):
    model = "tests.support.coupled.Towers,batchnorm:true"
    result = cli("check", *job("parallel.devices=[cpu,cpu]", "trainer.accumulate=2", model=model, rows=48))
    assert result.status == 1 and "one micro-batch at a time" in result.out and "couples" not in result.out


@pytest.mark.parametrize(
    ("strategy", "limit", "passes"),
    [
        *(("balanced", 20, 1), ("balanced", 10, 2), ("balanced_gather", 10, 2)),
        *(pytest.param("fsdp", *case, marks=pytest.mark.slow) for case in ((20, 1), (10, 2))),
    ],
)
def test_the_plan_allows_for_the_loss_on_device_0(train, strategy, limit, passes):
    settings = f"parallel={strategy}", "parallel.gpu0_bsz=auto", f"parallel.memory_limit={limit}MiB"
    summary = train(*job(*settings, model=f"{HERE}.Wide", rows=1024, batch=512)).summary
    assert min(summary["accumulate"], 2) == passes
    for predicted, measured in zip(summary["predicted_bytes"], summary["peak_bytes"], strict=True):
        assert 0.95 * measured < predicted <= limit * 2**20 and predicted < 1.35 * measured


class Pooled(Towers):
    """Its table outweighs all else, and is gathered with a layer that only the loss uses."""

    def __init__(self):
        super().__init__()
        self.table, self.pool = nn.Parameter(torch.ones(100_000, 4)), nn.Linear(4, 4)

    def forward(self, images, texts):
        return self.image(images) * self.table[0], self.text(texts)


def pooling():
    return WholeBatchLoss(lambda model, shard: model(*shard), lambda model, x: info_nce(model, map(model.pool, x)))


class Siamese(Towers):
    def __init__(self):
        super().__init__()
        self.encoder = sharded.Wide(blocks=8)

    def forward(self, images, texts):
        return self.encoder(F.pad(images, (0, 1))), self.encoder(texts.repeat(1, 2).double())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Siamese", "Pooled"])
def test_the_plan_of_fsdp_counts_a_second_call_and_the_weights_of_the_loss(train, model):
    settings = ["parallel=fsdp", "parallel.devices=[cpu,cpu]", "parallel.memory_limit=1GiB", "parallel.recompute=true"]
    if model == "Pooled":
        settings[-1:] = "parallel.gpu0_bsz=0", "~task", f"+task={{_target_:{HERE}.pooling}}"
    summary = train(*job(*settings, model=f"{HERE}.{model}")).summary
    for predicted, measured in zip(summary["predicted_bytes"], summary["peak_bytes"], strict=True):
        assert 0.95 * measured < predicted < 1.4 * measured  # on the CPU a rank's peak varies by one gather's buffer


def test_settings_that_cannot_hold_are_named(train):
    train(*job("task.temperature=0"), ok=False).refused("task.temperature=0 must be a number above 0")
    train("task=contrastive", "model=mlp", ok=False).refused("pairs of inputs", "got an input and a label")
    result = train(*job("parallel.reduction=mean_of_means"))
    assert "cannot honour parallel.reduction" in result.err
    assert_same_state(result.weights, plain_loop(result)[0].state_dict())


def test_the_page(follow):  # noqa: F811
    views, dice = follow("contrastive.md")
    del sys.modules["views"], sys.modules["dice"]
    assert views.summary["val_accuracy"] > 0.5 and dice.summary["val_accuracy"] > 0.8
    assert not views.err and not dice.err


def test_the_task_is_clip_s_own_loss_in_chunks_too(monkeypatch):
    model, (images, texts) = tiny_clip().double(), captions(7, torch.Generator().manual_seed(0))
    batch, weights = {"pixel_values": images, "input_ids": texts}, list(model.parameters())
    own = model(**batch, return_loss=True)
    found = sum((each.argmax(1) == torch.arange(7)).sum() for each in (own.logits_per_text, own.logits_per_image))
    expected = own.loss, torch.autograd.grad(own.loss, weights), found.double() / 2
    for most in 49, 21:
        monkeypatch.setattr(contrastive, "_MOST_LOGITS", most)
        loss, count, metrics = Contrastive()(model, batch)
        torch.testing.assert_close(
            (loss / count, torch.autograd.grad(loss / count, weights), metrics["accuracy"]), expected
        )


def test_one_encoder_s_tokens_are_pooled_without_padding():
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, ids = BertModel(BertConfig(vocab_size=11, **sizes)).double().eval(), torch.randint(11, (2, 3, 5))
    mask = torch.arange(5) < torch.tensor([[5], [2], [3]])
    loss, count, _ = Contrastive(0.1)(model, [{"input_ids": side, "attention_mask": mask} for side in ids])
    sides = [[model(row[own][None]).last_hidden_state.mean(1) for row, own in zip(x, mask, strict=True)] for x in ids]
    fixed = SimpleNamespace(logit_scale=torch.tensor(10.0).double().log())
    torch.testing.assert_close((loss, count), clip_loss(fixed, [F.normalize(torch.cat(side)) for side in sides]))


@pytest.mark.parametrize(
    ("model", "batch", "message"),
    [
        (nn.Identity(), [torch.ones(2, 3)] * 3, "got 3 parts"),
        (nn.Identity(), [torch.ones(2, 3, 4)] * 2, r"the model gave \[2, 3, 4\]"),
        (nn.Bilinear(3, 3, 4), [torch.ones(2, 3)] * 2, r"must return their two embeddings.*returned \[2, 4\]"),
    ],
)
def test_what_is_no_pair_of_embeddings_is_named(model, batch, message):
    with pytest.raises(RunError, match=message):
        Contrastive()(model, batch)
