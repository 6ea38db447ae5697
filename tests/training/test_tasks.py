"""The built-in tasks, against transformers' own losses on unpadded samples and against plain loops."""

import copy
import dataclasses
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from balanced.models.transformer import Transformer
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from balanced import BalancedDataParallel, BalancedStep
from balanced.training.language_tasks import CausalLM, Seq2Seq, labels_are_shifted
from balanced.training.numeric_tasks import Multilabel, Regression
from balanced.training.tasks import Classification
from balanced.utils.errors import RunError
from tests.support.language import needs_transformers
from tests.training.test_chunked_loss import CHUNK, LogitRows, small_chunks  # noqa: F401

CPUS, SGD = ["cpu"] * 3, partial(torch.optim.SGD, lr=0.1)
TOKENS = {"vocab_size": 23, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER |= {"num_key_value_heads": 2, "initializer_range": 0.5}
BART = {"d_model": 8, "dropout": 0.0, "decoder_start_token_id": 2, "init_std": 0.5, "encoder_layerdrop": 0.0}
BART |= {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
BART |= {"attention_dropout": 0.0, "decoder_layerdrop": 0.0}
GPT2 = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 12, "initializer_range": 0.5}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
MODELS = {
    "GPT2LMHeadModel": GPT2 | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "LlamaForCausalLM": DECODER,
    "MixtralForCausalLM": DECODER | {"num_local_experts": 4, "output_router_logits": True},
    "T5ForConditionalGeneration": T5 | {"decoder_start_token_id": 0},
    "BartForConditionalGeneration": BART,
    "M2M100ForConditionalGeneration": BART,
}


def pretrained(name):
    kind = getattr(needs_transformers(), name)
    torch.manual_seed(0)
    return kind(kind.config_class(**TOKENS, **MODELS[name]))


def rows(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, 23, (length,), generator=generator) for length in lengths]


def padded(samples, side):
    samples = [sample | {"attention_mask": torch.ones_like(sample["input_ids"])} for sample in samples]
    pad = partial(pad_sequence, batch_first=True, padding_side=side)
    return {key: pad([s[key] for s in samples], padding_value=-100 * (key == "labels")) for key in samples[0]}


def answers(*lengths):
    """Samples whose last two tokens are the answer."""
    return [{"input_ids": ids, "labels": F.pad(ids[-2:], (len(ids) - 2, 0), value=-100)} for ids in rows(*lengths)]


def translations():
    return [{"input_ids": a, "labels": b} for a, b in zip(rows(5, 2, 7, 3), rows(2, 6, 3, 4, seed=1), strict=True)]


def assert_same_step(model, task, batch, mean_loss):
    """One step on uneven shares gives the loss and the weights that `mean_loss(model)` gives in a plain loop."""
    plain = copy.deepcopy(model)
    (expected := mean_loss(plain)).backward()
    SGD(plain.parameters()).step()
    assert float(BalancedStep(model, task, SGD, CPUS, 1)(batch)) == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def own_loss(samples, skipped):
    """transformers' loss of each sample alone, weighted by its labels after the first `skipped`."""

    def mean_loss(model):
        each = [{"labels": s["input_ids"]} | s for s in samples]
        counts = [int((s["labels"][skipped:] != -100).sum()) for s in each]
        losses = [model(**{key: value[None] for key, value in s.items()}).loss for s in each]
        return sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)

    return mean_loss


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("labels", [True, False], ids=["answers", "no labels"])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_causal_lm_gives_transformers_own_loss(name, labels, side):
    samples = answers(5, 3, 9, 4, 7) if labels else [{"input_ids": ids} for ids in rows(5, 3, 9, 4, 7)]
    assert_same_step(pretrained(name), CausalLM(), padded(samples, side), own_loss(samples, 1))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", [name for name in MODELS if name.endswith("Generation")])
def test_seq2seq_gives_transformers_own_loss(name, side):
    assert_same_step(pretrained(name), Seq2Seq(), padded(translations(), side), own_loss(translations(), 0))


@pytest.mark.parametrize(
    ("name", "task", "samples"),
    [("GPT2LMHeadModel", CausalLM(), answers(5, 3, 9)), ("T5ForConditionalGeneration", Seq2Seq(), translations())],
)
def test_language_tasks_see_through_the_wrapper_and_keep_no_cache(name, task, samples):
    model, batch, seen = pretrained(name), padded(samples, "left"), []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["use_cache"]), with_kwargs=True)
    net = BalancedDataParallel(1, model, CPUS)
    torch.testing.assert_close(task(net, batch), task(model, batch))
    assert seen and not any(seen)
    assert task.predict(net, batch) == task.predict(model, batch)


def test_a_routers_loss_is_trained_on_and_named_where_it_depends_on_the_split():
    model, batch, task = pretrained("MixtralForCausalLM"), padded(answers(5, 3, 9, 4), "right"), CausalLM()
    model.router_aux_loss_coef = 0.5
    loss, count, metrics = task(model, batch)
    theirs = model(**batch)
    torch.testing.assert_close(loss / count, theirs.loss)
    means = {"loss": (loss / count).item(), "router_loss": (metrics["router_loss"] / count).item()}
    entropy = (theirs.loss - 0.5 * theirs.aux_loss).item()
    assert task.derived_metrics(means)["perplexity"] == pytest.approx(math.exp(entropy), rel=1e-5)
    with pytest.warns(UserWarning, match="aux_loss"):
        BalancedStep(model, task, SGD, CPUS, 1).check(batch)


def test_perplexity_does_not_overflow_and_is_not_given_for_a_smoothed_loss():
    assert CausalLM().derived_metrics({"loss": 1e4}) == {"perplexity": math.inf}
    assert CausalLM().derived_metrics({}) == CausalLM(0.1).derived_metrics({"loss": 2.0}) == {}


@pytest.mark.parametrize("form", ["ids", "dict", "next tokens", "repeated"])
def test_causal_lm_shifts_once_for_our_own_model_and_chunks_its_loss(form, small_chunks):  # noqa: F811
    torch.manual_seed(0)
    model, ids = Transformer(64, 9, width=8, layers=1), torch.stack(rows(9, 9, 9, 9))
    batch = {
        "ids": ids,
        "dict": {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids},
        "next tokens": (ids[:, :-1], ids[:, 1:]),
        "repeated": (ids, ids),
    }[form]

    def mean_loss(plain):
        return F.cross_entropy(plain(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    with LogitRows(64) as logits:
        CausalLM()(model, batch)
    assert logits.most == CHUNK
    assert_same_step(model, CausalLM(), batch, mean_loss)


def test_causal_lm_compiles_as_one_graph():
    model, batch = Transformer(23, 9, width=8, layers=1), padded(answers(5, 3, 9), "left")
    compiled = torch.compile(CausalLM(), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(model, batch), CausalLM()(model, batch))


def test_labels_that_were_shifted_already_are_recognised():
    ids = torch.stack(rows(9, 9))
    assert labels_are_shifted(CausalLM(), {"input_ids": ids[:, :-1], "labels": ids[:, 1:]})
    assert not labels_are_shifted(CausalLM(), padded(answers(5, 9, 4), "left"))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(23, 4), nn.Linear(4, 23)

    def forward(self, source, so_far):
        return self.out(self.words(source).mean(1, keepdim=True) + self.words(so_far))


def test_seq2seq_gives_a_model_of_ones_own_the_target_so_far():
    source, target = torch.stack(rows(4, 4, 4)), pad_sequence(rows(5, 2, 3, seed=1), True, -100)

    def mean_loss(model):
        return F.cross_entropy(model(source, target[:, :-1].clamp(min=0)).transpose(1, 2), target[:, 1:])

    assert_same_step(Translator(), Seq2Seq(), (source, target), mean_loss)
    assert [len(row) for row in Seq2Seq().predict(Translator(), (source, target))["prediction"]] == [4, 1, 2]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("lengths", [(5, 3, 8, 4), (5, 12, 3)], ids=["together", "at the end of the context"])
def test_causal_lm_generates_what_each_prompt_would_alone(lengths, side):
    model, samples = pretrained("GPT2LMHeadModel").eval(), answers(*lengths)
    model.generation_config.eos_token_id = model.generate(samples[0]["input_ids"][None, :-2], max_new_tokens=2)[
        0, -1
    ].item()
    found = CausalLM(generation={"max_new_tokens": 5}).predict(model, padded(samples, side))
    for i, sample in enumerate(samples):
        prompt = sample["input_ids"][:-2]
        alone = model.generate(prompt[None], max_new_tokens=min(5, 12 - len(prompt)))[0, len(prompt) :]
        expected = {"prompt": prompt, "prediction": alone, "target": sample["input_ids"][-2:]}
        assert {key: column[i] for key, column in found.items()} == {k: v.tolist() for k, v in expected.items()}


def test_seq2seq_generates_what_each_source_would_alone():
    model, samples = pretrained("BartForConditionalGeneration").eval(), translations()
    found = Seq2Seq(generation={"max_new_tokens": 5}).predict(model, padded(samples, "left"))
    assert found["prediction"] == [
        model.generate(s["input_ids"][None], max_new_tokens=5)[0, 1:].tolist() for s in samples
    ]
    assert found["target"] == [s["labels"].tolist() for s in samples]


def test_metrics_get_a_row_for_each_token_that_counts():
    model, samples = pretrained("GPT2LMHeadModel").eval(), answers(5, 3, 9)
    probabilities, targets = CausalLM().metric_inputs(model, padded(samples, "left"))
    assert targets.tolist() == [token for s in samples for token in s["input_ids"][-2:].tolist()]
    torch.testing.assert_close(F.nll_loss(probabilities.log(), targets), own_loss(samples, 1)(model))


@pytest.mark.parametrize(("loss", "plain"), [("mse", F.mse_loss), ("mae", F.l1_loss), ("huber", F.huber_loss)])
@pytest.mark.parametrize("shape", [(7,), (7, 1), (7, 3)])
def test_regression_never_broadcasts(loss, plain, shape):
    x, y = torch.randn(7, 4), 3 * torch.randn(shape)
    model = nn.Linear(4, y[0].numel())
    assert_same_step(model, Regression(loss), (x, y), lambda m: plain(m(x), y.view(7, -1)))
    outputs, targets = Regression().metric_inputs(model, (x, y))
    assert outputs.shape == targets.shape == y.squeeze().shape == Regression().predict(model, x)["prediction"].shape


def test_multilabel_leaves_out_unknown_labels():
    torch.manual_seed(0)
    model, x, y = nn.Linear(4, 3), torch.randn(7, 4), torch.randint(2, (7, 3))
    y[0, 1] = y[4, 0] = -100
    known = y != -100
    assert_same_step(
        model, Multilabel(), (x, y), lambda m: F.binary_cross_entropy_with_logits(m(x)[known], y[known].float())
    )
    task = Multilabel(threshold=0.4)
    found, (_, count, metrics) = task.predict(model, x)["prediction"][known], task(model, (x, y))
    assert found.tolist() == (model(x).sigmoid() > 0.4)[known].tolist()
    precision, recall = y[known][found == 1].double().mean(), found[y[known] == 1].double().mean()
    assert float(torch.div(*metrics["micro_f1"])) == pytest.approx(float(2 / (1 / precision + 1 / recall)))
    assert (count, metrics["accuracy"]) == (19, (found == y[known]).sum())
    torch.testing.assert_close(task.metric_inputs(model, (x, y)), (model(x).sigmoid(), y))


@pytest.mark.parametrize("task", [Regression(), Multilabel(), CausalLM(), Seq2Seq()])
def test_a_batch_that_does_not_fit_names_the_task(task):
    with pytest.raises(RunError, match=r"task=\w+ needs .*\[5\]"):
        task(nn.Linear(4, 3), (torch.randn(5, 4), torch.zeros(5)))


def test_classification_predicts_for_unlabelled_samples_and_drops_ignored_targets():
    model, x, y = nn.Linear(4, 3), torch.randn(2, 2, 4), torch.tensor([[1, -100], [0, 2]])
    expected = model(x).softmax(2).flatten(0, 1)[[0, 2, 3]], torch.tensor([1, 0, 2])
    torch.testing.assert_close(Classification().metric_inputs(model, (x, y)), expected)
    for batch in x[0], [x[0]], {"input": x[0]}:
        columns = {"prediction": model(x[0]).argmax(1), "probabilities": model(x[0]).softmax(1)}
        torch.testing.assert_close(Classification().predict(model, batch), columns)
    assert list(Classification().predict(model, (x, y))) == ["prediction", "target"]


def test_attributes_can_be_set_and_frozen_subclasses_still_work():
    for task in Classification(), CausalLM(), Seq2Seq(), Regression(), Multilabel():
        task.target, task.weight = "y", 0.5
        assert (task.target, task.weight) == ("y", 0.5)

    @dataclasses.dataclass(frozen=True)
    class Mine(Classification):
        weight: float = 1.0

    model, x, y = nn.Linear(4, 3), torch.randn(2, 4), torch.tensor([0, 2])
    expected = F.cross_entropy(model(x), y, reduction="sum", label_smoothing=0.1)
    torch.testing.assert_close(Mine(0.1, weight=2.0)(model, (x, y))[0], expected)
