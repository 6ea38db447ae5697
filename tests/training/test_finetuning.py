"""The recipes of docs/finetuning.md and docs/tasks.md, and the pretrained/ that a run leaves."""

import json
import math
import re
import shlex

import pytest
import torch
from balanced.data.chat import Chats
from torch import nn

from tests.support import ROOT
from tests.support.data_files import REVIEWS, write_encoder
from tests.support.language import CHATS, loss_on_answers, needs_transformers, write_causal_lm, write_chats
from tests.support.research import node

PAGE, TASKS = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("finetuning.md", "tasks.md"))
LORA, PREDICT, CALLBACK = (shlex.split(line)[2:] for line in re.findall(r"```sh\n(.*)\n```", PAGE))
TEXT, REGRESSION, MULTILABEL = map(shlex.split, re.findall(r"^balanced train (.*)", TASKS, re.M))
VAL, UNEVEN = CHATS[-4:], "parallel.gpu0_bsz=2"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_causal_lm(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture
def sft(base, tmp_path):
    """Settings for a short run on a tiny model."""
    write_chats(tmp_path / "chats.jsonl", CHATS[:-4])
    write_chats(tmp_path / "val.jsonl", VAL)
    short = "trainer.batch_size=7", "trainer.epochs=2", "optimizer.lr=0.01"
    return "experiment=sft", "data.path=chats.jsonl", "data.val_path=val.jsonl", f"model.name={base}", *short


def exported(run):
    """The model and the tokenizer, loaded as the manual says."""
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names := {"run_folder": run.folder})
    return names["model"], names["tokenizer"]


def assert_learnt_and_exported(run, name):
    model, tokenizer = exported(run)
    loss, before = run.summary["val_loss"], needs_transformers().AutoModelForCausalLM.from_pretrained(name)
    assert loss_on_answers(model, tokenizer, VAL) == pytest.approx(loss, rel=1e-5)
    assert loss < loss_on_answers(before, tokenizer, VAL) - 0.3
    assert run.summary["val_metrics"]["perplexity"] == pytest.approx(math.exp(loss))
    assert "WARNING" not in (run.folder / "train.log").read_text()


def test_all_weights_train_alike_on_any_split_and_a_longer_resume_replaces_the_export(train, sft, base):
    settings = *sft, "trainer.precision=fp64", "scheduler=none"
    single, run = train(*settings, "parallel=single"), train(*settings, UNEVEN, "trainer.epochs=1")
    train(f"resume={run.folder}", "trainer.epochs=2", folder=run.folder)
    for each in run, train(*settings, UNEVEN, "parallel=balanced_gather"):
        torch.testing.assert_close(each.weights, single.weights, rtol=0, atol=1e-8)
        assert_learnt_and_exported(each, base)
    assert [path.name for path in run.folder.glob("*pretrained*")] == ["pretrained"]


def test_lora_trains_alike_under_ddp_and_after_a_resume_and_stores_no_frozen_weight(train, sft, base):
    pytest.importorskip("peft", reason="needs the lora extra")
    settings = *LORA, *sft, "trainer.precision=fp64", "trainer.checkpoint_every=4"
    single = train(*settings, "parallel=single")
    run = train(*settings, UNEVEN, "parallel=ddp", "parallel.devices=[cpu,cpu]")
    torch.testing.assert_close(run.weights, single.weights, rtol=0, atol=1e-8)
    assert_learnt_and_exported(run, base)
    stored = torch.load(run.folder / "checkpoints/step_00000004.pt", weights_only=True)["model"]
    assert all("lora_" in name for name in (*stored, *run.weights))
    assert [path.name for path in run.folder.glob("pretrained/*.safetensors")] == ["adapter_model.safetensors"]
    for name in "model.pt", "checkpoints/step_00000006.pt":
        (run.folder / name).unlink()
    train(f"resume={run.folder}", "parallel.strategy=balanced", folder=run.folder)
    torch.testing.assert_close(run.weights, single.weights, rtol=0, atol=1e-8)
    assert_learnt_and_exported(run, base)


def test_an_adapter_that_lacks_trained_weights_says_how_to_get_them(train, sft, base):
    peft = pytest.importorskip("peft", reason="needs the lora extra")
    run = train(*LORA, *sft, node("callbacks.norms", "Does", what="unfreeze_norms", at=1), UNEVEN)
    assert re.search(r"not the trained model.* 6 tensors .*ln_1\.weight", (run.folder / "train.log").read_text())
    model, tokenizer = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "pretrained"), exported(run)[1]
    assert loss_on_answers(model, tokenizer, VAL) != pytest.approx(run.summary["val_loss"], rel=1e-3)
    model.load_state_dict(run.weights, strict=False)
    assert loss_on_answers(model, tokenizer, VAL) == pytest.approx(run.summary["val_loss"], rel=1e-5)


@pytest.mark.slow
def test_distilgpt2_learns_under_lora(train, sft):
    pytest.importorskip("peft", reason="needs the lora extra")
    name = "distilbert/distilgpt2"
    try:
        needs_transformers().AutoModelForCausalLM.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    short = "trainer.max_steps=2", "trainer.batch_size=5", "optimizer.lr=1e-3", "trainer.check=false"
    run = train(*LORA, *sft, f"model.name={name}", *short, UNEVEN, "parallel.devices=[cpu,cpu]")
    assert_learnt_and_exported(run, name)


def test_the_callback_and_predict_write_what_the_exported_model_answers(train, cli, sft, tmp_path):
    def answer(chat):
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].size(1) :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    command = [str(ROOT / each) if each == "examples/conf" else each for each in CALLBACK]
    short = "callbacks.generate_text.max_new_tokens=6", "task.generation.max_new_tokens=6"
    run = train(*command, *sft, *short, UNEVEN)
    model, tokenizer = exported(run)
    first, last = map(json.loads, (run.folder / "generations.jsonl").read_bytes().splitlines())
    assert (first["step"], last["step"]) == (3, 6) and repr(last["answer"]) in run.out + run.err
    assert last["answer"] == answer([{"role": "user", "content": "Capital of Chile?"}]).strip()
    result = cli("predict", run.folder, *PREDICT[1:])
    assert result.status == 0, result.err
    lines = [json.loads(line) for line in (tmp_path / "answers.jsonl").read_bytes().splitlines()]
    assert [(line["prediction"], line["target"]) for line in lines] == [
        (answer(chat[:-1]), f" {chat[-1]['content']}") for chat in VAL
    ]


def test_the_manuals_chats_are_read(base, tmp_path):
    (path := tmp_path / "a.jsonl").write_text(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])
    assert len(Chats("train", base, path, path)) == 3


def test_bad_settings_of_the_model_are_named(train, sft, tmp_path):
    pytest.importorskip("peft", reason="needs the lora extra")
    train(*sft, "model.lora=true", ok=False).refused("model.lora=True", "rank")
    train(*sft, "model.dtype=bfloat16", ok=False).refused("model.dtype", "trainer.precision")
    train(*sft, "model.lora=2", "model.lora_targets=[c_attn,q_proj]", ok=False).refused("q_proj", "c_fc")
    train("model=causal_lm", f"model.name={write_encoder(tmp_path / 'bert')}", ok=False).refused("is an encoder")


def test_causal_lm_does_not_shift_the_targets_of_data_text_again(train, tmp_path):
    (tmp_path / "books").write_text("one two three four five six seven\n" * 100)
    short = "trainer.max_steps=2", "trainer.precision=fp64", "model.width=8", "data.context=8"
    plain = train(*TEXT, *short, "task=classification", "parallel=single")
    torch.testing.assert_close(train(*TEXT, *short, UNEVEN).weights, plain.weights, rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("command", "cells", "scores"),
    [
        (REGRESSION, {"good": "4.5", "bad": "1"}, {"good": {"label": 4.5}, "bad": {"label": 1}}),
        (MULTILABEL, {"good": "fun|new", "bad": "new"}, {"good": {"fun": 1, "new": 1}, "bad": {"fun": 0, "new": 1}}),
    ],
    ids=["regression", "multilabel"],
)
def test_a_pipeline_on_an_exported_encoder_gives_the_runs_loss(train, tmp_path, command, cells, scores):
    name = next(each for each in command if each.startswith("data.path=")).partition("=")[2]
    (tmp_path / name).write_text("text,label\n" + "".join(f'"{text}",{cells[kind]}\n' for text, kind in REVIEWS))
    model = f"model.name={write_encoder(tmp_path / 'bert')}"
    run = train(*command, model, f"data.val_path={name}", "optimizer.lr=0.05", UNEVEN)
    pipeline = needs_transformers().pipeline(
        "text-classification", str(run.folder / "pretrained"), top_k=None, device="cpu"
    )
    found = zip(pipeline([text for text, _ in REVIEWS]), REVIEWS, strict=True)
    pairs = torch.tensor([(each["score"], scores[kind][each["label"]]) for row, (_, kind) in found for each in row])
    loss = nn.functional.mse_loss if command is REGRESSION else nn.functional.binary_cross_entropy
    assert run.summary["val_loss"] == pytest.approx(loss(*pairs.T).item(), rel=1e-4)


def test_a_failing_save_pretrained_only_warns_and_leaves_no_part(train, monkeypatch):
    def save_pretrained(self, folder):
        torch.save({}, f"{folder}/half.pt")
        raise KeyError("no config")

    monkeypatch.setattr("balanced.models.mlp.MLP.save_pretrained", save_pretrained, raising=False)
    run = train("model=mlp", "trainer.max_steps=1")
    assert run.summary["status"] == "finished" and run.weights and not list(run.folder.glob("*pretrained*"))
    assert "could not be written (KeyError: 'no config')" in run.out + run.err
