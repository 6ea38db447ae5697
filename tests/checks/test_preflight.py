"""`step.check` and `trainer.check`: what they name, what they leave alone, and the harness's defaults for a model."""

import copy
import os
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

from balanced import BalancedStep, along, whole
from tests.support import bugs
from tests.support.planted import Net, Rows, job

SGD = partial(torch.optim.SGD, lr=0.1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows(count=12):
    return torch.randn(count, 6), torch.arange(count) % 3


def summed(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])


def said(model, loss_fn, batch, devices=("cpu",) * 3, **options):
    step = BalancedStep(model, loss_fn, SGD, devices, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step.check(batch)
    return [str(each.message) for each in caught]


class Through(Net):
    def __init__(self, change, **options):
        super().__init__(**options)
        self.change = change

    def forward(self, x):
        return self.layers(self.change(x))


def centre(x):
    return x - x.mean(0)


def centred(**options):
    return Through(centre, **options)


def contrastive(model, batch):
    z = model(batch[0])
    return F.cross_entropy(z @ z.T, torch.arange(len(z)), reduction="sum"), len(z)


def mean(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1]), len(batch[1])


def mean_and_one(model, batch):
    return mean(model, batch)[0], 1


def hardest_negative(model, batch):
    z, other = model(batch[0]), batch[1][:, None] != batch[1]
    return (1 - torch.cdist(z, z).where(other, 9).amin(1)).relu().sum(), len(z)


def penalised(model, batch):
    return summed(model, batch)[0] + 0.01 * model.layers[0].weight.square().sum(), len(batch[1])


def class_weighted(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], torch.tensor([1.0, 3, 9])) * len(batch[1]), len(batch[1])


def noisy_mean(model, batch):
    return F.mse_loss(model(batch[0] + torch.randn_like(batch[0])), torch.randn(len(batch[0]), 3)), len(batch[0])


FAULTS = {
    "in-batch negatives": (Net, contrastive, "couples samples"),
    "the hardest negative": (Net, hardest_negative, "couples samples"),
    "a penalty per call": (Net, penalised, "couples samples"),
    "a weighted mean times the rows": (Net, class_weighted, "couples samples"),
    "centring, beside dropout and BatchNorm": (partial(centred, dropout=0.5, norm=True), summed, "couples samples"),
    "scaling by the batch's maximum": (partial(Through, lambda x: x / x.max()), summed, "couples samples"),
    "a mean": (partial(Net, dropout=0.5), mean, "a mean where a sum is due"),
    "a mean with a count of one": (Net, mean_and_one, "a mean where a sum is due"),
    "a mean over noise": (Net, noisy_mean, "a mean where a sum is due"),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_loss_that_is_no_sum_over_samples_is_named_once(name, precision):
    build, loss_fn, words = FAULTS[name]
    (message,) = said(build(), loss_fn, rows(), precision=precision)
    assert words in message


def test_coupling_is_named_only_where_a_batch_is_divided():
    assert not said(Net(), contrastive, rows(), ["cpu"])
    assert not said(Net(), mean_and_one, rows(), ["cpu"])
    assert not said(Net(), contrastive, rows(), ["cpu", "cpu"], gpu0_bsz=0)
    assert "couples" in said(Net(), contrastive, rows(), ["cpu"], accumulate=2)[0]
    assert "a mean" in said(Net(), mean, rows(), ["cpu"])[0]


class Stateful(Net):
    """Writes in every way that a forward pass can, and is still a sum over samples."""

    def __init__(self):
        super().__init__(dropout=0.5, norm=True)
        self.teacher, self.shift = nn.Parameter(torch.randn(200, 200), False), nn.Parameter(torch.zeros(6))
        self.centre, self.norm = nn.Buffer(torch.zeros(6)), nn.InstanceNorm1d(2, track_running_stats=True)
        self.seen, self.tally, self.ready, self.rng = {"rows": []}, np.zeros(1), False, np.random.default_rng(0)

    def forward(self, x):
        if not self.ready:
            self.shift.data, self.ready = -x.mean(0), True
            self.layers[0].register_forward_hook(lambda layer, inputs, output: output * 2)
        self.teacher.data[3].mul_(0.5)
        self.seen["rows"].append(len(x))
        self.tally += 1
        x = self.norm(x.view(-1, 2, 3)).flatten(1) + x
        y = super().forward(x + self.shift - self.centre + self.rng.random() + random.random() + np.random.rand())
        self.centre.lerp_(x.mean(0), 0.5)
        return y


def sampled(model, batch):
    losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return sum(loss * torch.randperm(9)[:3].sum() for loss in losses), len(losses)


def few_proposals(model, batch):
    """As a detector's second stage: a mean over sampled terms, of which a sample may have a few less."""
    losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    terms = torch.cat([loss.expand(64)[torch.randperm(64 - int(y))] for loss, y in zip(losses, batch[1], strict=True)])
    return terms.mean() * len(losses), len(losses)


def gradient_penalty(model, batch):
    x = batch[0].clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum(), len(x)


def per_token(model, batch):
    targets = torch.where(batch[0][:, :4] > -0.5, batch[1][:, None], -100)
    logits, count = model(batch[0])[:, :, None].expand(-1, -1, 4), (targets >= 0).sum()
    return F.cross_entropy(logits, targets) * count, count


def attention(x):
    return F.scaled_dot_product_attention(*[x.view(-1, 1, 2, 3)] * 3, dropout_p=0.5).flatten(1)


SOUND = {
    "dropout and BatchNorm": (partial(Net, dropout=0.5, norm=True), summed),
    "BatchNorm with no running statistics": (lambda: Through(nn.BatchNorm1d(6, track_running_stats=False)), summed),
    "functional dropout": (partial(Through, F.dropout), summed),
    "attention dropout": (partial(Through, attention), summed),
    "LayerDrop": (partial(Through, lambda x: x if torch.rand([]) < 0.5 else x.tanh()), summed),
    "unseeded noise": (partial(Through, lambda x: x + os.urandom(1)[0] / 256), summed),
    "random masks": (partial(Through, lambda x: x * (torch.rand_like(x) < 0.5)), summed),
    "bf16 weights": (lambda: Through(torch.Tensor.bfloat16).bfloat16(), summed),
    "state that forward writes": (Stateful, summed),
    "sampled terms": (Net, sampled),
    "a mean over sampled proposals": (Net, few_proposals),
    "a gradient penalty": (Net, gradient_penalty),
    "a mean over tokens times their count": (Net, per_token),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_loss_draws_no_warning(name):
    build, loss_fn = SOUND[name]
    for seed in range(4):
        torch.manual_seed(seed)
        assert not said(build(), loss_fn, rows())


def padding_in_forward(model, batch):
    """As a detector does: the padding changes every sample's loss."""
    padded = nn.utils.rnn.pad_sequence(list(batch[0]), batch_first=True)
    return model(padded).square().sum(), len(padded)


def test_every_form_of_batch_is_checked():
    ragged = [torch.randn(2 + i, 6) for i in range(8)]
    forms = {
        padding_in_forward: [along(0, ragged)],
        lambda model, b: (model(b["x"].transpose(0, 1) * b["mask"]).square().sum(), b["x"].size(1)): {
            "x": along(1, torch.randn(5, 8, 6)),
            "mask": whole(torch.randn(6)),
        },
        lambda model, b: (model(b.data).square().sum(), len(pad_packed_sequence(b)[1])): pack_sequence(ragged, False),
    }
    for loss_fn, batch in forms.items():
        assert not said(Net(), loss_fn, batch)
        assert "couples" in said(centred(), loss_fn, batch)[0]


class Counting:
    calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return summed(model, batch)


def random_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_check_leaves_no_trace(device):
    model, loss_fn, batch = Stateful().to(device), Counting(), rows()
    twin, before, addresses = copy.deepcopy(model), random_states(), [w.data_ptr() for w in model.parameters()]
    gpu_state = None if device == "cpu" else torch.cuda.get_rng_state()
    assert not said(model, loss_fn, batch, [device] * 2)
    assert random_states() == before and (gpu_state is None or gpu_state.equal(torch.cuda.get_rng_state()))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert addresses == [w.data_ptr() for w in model.parameters()] and all(w.grad is None for w in model.parameters())
    assert (loss_fn.calls, model.calls, model.seen, model.tally, model.ready) == (0, 0, {"rows": []}, 0, False)
    assert model.rng.random() == twin.rng.random() and all(each.training for each in model.modules())
    assert not model.centre.requires_grad and torch.equal(
        model.layers[0].to("cpu")(batch[0]), twin.cpu().layers[0](batch[0])
    )


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_on_a_gpu_it_tells_faults_from_rounding_and_copies_no_weights(precision):
    model = Through(nn.Sequential(nn.Linear(6, 4096), nn.Linear(4096, 4096), nn.Dropout(), nn.Linear(4096, 6)))
    step = BalancedStep(model, summed, SGD, [0, 0], precision=precision)
    torch.cuda.reset_peak_memory_stats()
    step.check(rows())
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert "a mean" in said(model, mean, rows(), [0, 0], precision=precision)[0]


def test_steps_after_a_check_are_the_same_bit_for_bit():
    def trained(check):
        torch.manual_seed(0)
        step, batch = BalancedStep(Net(dropout=0.5, norm=True), summed, SGD, ["cpu"] * 3, 2), rows()
        for _ in range(3):
            if check:
                step.check(batch)
            step(batch)
        return step.module.state_dict()

    torch.testing.assert_close(trained(True), trained(False), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "options"), [("llama", {}), ("opt", {"layerdrop": 0.5, "ffn_dim": 8})])
def test_a_hugging_face_loss_must_be_counted_by_tokens(kind, options):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 30,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes, **options, initializer_range=0.5, init_std=0.5)
    model, mask = transformers.AutoModelForCausalLM.from_config(config), torch.arange(9) < torch.arange(2, 10)[:, None]
    ids = torch.randint(3, 30, (8, 9))
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}

    def times(count):
        return lambda model, batch: (model(**batch).loss * count(batch), count(batch))

    assert not said(model, times(lambda batch: batch["attention_mask"][:, 1:].sum()), batch)
    assert "couples samples" in said(model, times(lambda batch: len(batch["labels"])), batch)[0]


def test_nothing_is_compiled():
    graphs = []
    double = torch.compile(lambda x: x * 2, backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert not said(Through(double), summed, rows()) and not graphs
    double(torch.ones(1))
    assert len(graphs) == 1


def test_a_check_that_cannot_run_says_so_and_changes_nothing():
    model = Net(fault="out of memory")
    (message,) = said(model, summed, rows())
    assert "could not run (OutOfMemoryError: planted)" in message and model.calls == 0
    assert "at least two rows" in said(Net(), summed, rows(1))[0]


def task(name):
    return "~task", f"+task={{_target_:tests.checks.test_preflight.{name},_partial_:true}}"


def log_of(result):
    return (result.folder / "train.log").read_text()


def short(*overrides, **model):
    return job("trainer.max_steps=2", *overrides, **model)


CENTRED = "model._target_=tests.checks.test_preflight.centred"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (task("contrastive"), True),
        ((*task("contrastive"), "trainer.check=false"), False),
        ((*task("contrastive"), "parallel=single"), False),
        ((*task("contrastive"), "parallel=single", "trainer.accumulate=2"), True),
        ((*task("contrastive"), "parallel=balanced_gather"), False),
        ((*task("contrastive"), "parallel=balanced_gather", "trainer.accumulate=2"), True),
        ((CENTRED, "parallel=balanced_gather"), True),
    ],
)
def test_a_run_names_coupling_where_it_does_harm(train, settings, named):
    log = log_of(train(*short(*settings)))
    assert log.count("couples samples") == log.count("WARNING") == named and "could not" not in log


class Drawing(Rows):
    def __init__(self, **options):
        super().__init__(**options)
        self.rng, self.reads = np.random.RandomState(0), 0

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index] + self.rng.rand() + self.reads / 100, self.y[index]


def test_the_check_changes_no_result(train):
    settings = (
        "model._target_=tests.checks.test_preflight.Stateful",
        "data.train._target_=tests.checks.test_preflight.Drawing",
        "parallel=single",
    )
    on, off = (train(*short(*settings, f"trainer.check={each}")) for each in ("true", "false"))
    torch.testing.assert_close(on.weights, off.weights, rtol=0, atol=0)
    assert "could not" not in log_of(on)


class Particular(Net):
    def forward(self, x):
        assert len(x) > 4 or not self.training, "too few rows"
        return super().forward(x)


def test_a_run_goes_on_when_the_check_cannot(train):
    result = train(*short("model._target_=tests.checks.test_preflight.Particular", "parallel=single"))
    assert result.summary["steps"] == 2 and "could not run (AssertionError: too few rows)" in log_of(result)


class Tokens(list):
    def __init__(self, count, labels, seed=0, noise=0):
        ids = torch.randint(1, 30, (count, 8), generator=torch.Generator().manual_seed(seed))
        tokens, late = ids[:, :-1], torch.arange(7) > 4
        forms = {
            "same": (tokens, tokens),
            "padded": (tokens.masked_fill(late, 0), tokens.masked_fill(late, -100)),
            "shifted": (tokens, ids[:, 1:]),
            "masked": (tokens.masked_fill(torch.arange(7) > 5, 0), tokens.masked_fill(~late, -100)),
        }
        super().__init__({"input": x, "labels": y} for x, y in zip(*forms[labels], strict=True))


def token_ids(labels):
    return [{"input_ids": sample["input"], "labels": sample["labels"]} for sample in Tokens(16, labels)]


@pytest.mark.parametrize("labels", ["same", "padded", "shifted", "masked"])
def test_labels_that_equal_the_inputs_are_named(train, labels):
    data = [f"data.{part}._target_=tests.checks.test_preflight.Tokens" for part in ("train", "val")]
    data += [f"+data.{part}.labels={labels}" for part in ("train", "val")]
    model = "~model", "+model={_target_:torch.nn.Embedding,num_embeddings:30,embedding_dim:30}"
    assert ("does not shift" in log_of(train(*short(*data, *model)))) == (labels in ("same", "padded"))


@pytest.mark.parametrize("labels", ["same", "shifted"])
def test_labels_that_would_be_shifted_twice_are_named(train, labels):
    data = [f"++data.{part}={{_target_:{__name__}.token_ids,labels:{labels}}}" for part in ("train", "val")]
    model = "~model", "+model={_target_:torch.nn.Embedding,num_embeddings:30,embedding_dim:30}"
    result = train("task=causal_lm", "trainer.max_steps=1", "~data", *data, *model)
    assert ("shifts them again" in log_of(result)) == (labels == "shifted")


class ByRank(Rows):
    """Numbers its classes as `enumerate(set(names))` does, in another order in each process, or has unseeded noise."""

    def __init__(self, relabel, **options):
        super().__init__(**options | {"noise": 0.1})
        self.y, self.own = (self.y + relabel * dist.get_rank()) % 3, np.random.default_rng()

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.own.random() + np.random.default_rng().random(), y


def heads_by_rank():
    model = Net()
    model.heads = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("ab", "ba")[dist.get_rank()]})
    return model


@pytest.mark.parametrize("disagree", [True, False])
def test_ranks_that_disagree_are_named(train, disagree):
    data = "data.train._target_=tests.checks.test_preflight.ByRank", f"+data.train.relabel={disagree}"
    model = ["model._target_=tests.checks.test_preflight.heads_by_rank"] * disagree
    log = log_of(train(*short(*data, *model, "parallel=ddp", "parallel.devices=[cpu,cpu]")))
    assert ("another batch[1] on rank 1" in log) == ("rank 1 has heads.b.weight" in log) == disagree
    assert log.count("ranks disagree") == 2 * disagree


def loaded(dtype="float32", frozen_norm=False):
    """As `from_pretrained` returns one: in evaluation mode, and in its file's precision."""
    model = Net(norm=True).to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    model.register_forward_pre_hook(lambda model, inputs: inputs[0].to(model.layers[0].weight.dtype))
    (model.layers[2] if frozen_norm else model).eval()
    return model


class Loader:
    from_pretrained = staticmethod(loaded)


LOADED = "model._target_=tests.checks.test_preflight.loaded"


@pytest.mark.parametrize("frozen_norm", [False, True])
def test_a_model_in_evaluation_mode_is_trained_in_training_mode(train, frozen_norm):
    result = train(*short(LOADED, frozen_norm=frozen_norm))
    assert result.weights["layers.2.num_batches_tracked"] == (0 if frozen_norm else 2)
    assert ("built in evaluation mode" in log_of(result)) != frozen_norm


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ((LOADED, "+model.dtype=bfloat16"), torch.float32),
        ((LOADED, "+model.dtype=float16", "trainer.precision=bf16"), torch.float32),
        (
            ("model._target_=tests.checks.test_preflight.Loader.from_pretrained", "+model.dtype=bfloat16"),
            torch.bfloat16,
        ),
        ((LOADED, "+model.dtype={_target_:hydra.utils.get_object,path:torch.bfloat16}"), torch.bfloat16),
    ],
)
def test_weights_are_trained_in_fp32_unless_a_dtype_is_asked_for(train, settings, dtype):
    result = train(*short(*settings, "parallel=single"))
    assert {each.dtype for each in result.weights.values()} == {dtype, torch.int64}
    assert ("trained in fp32" if dtype == torch.float32 else "trained in torch.bfloat16") in log_of(result)


def test_a_run_that_trained_in_bf16_resumes_in_fp32(train):
    with bugs.weights_keep_their_loaded_dtype():
        first = train(*short(LOADED, dtype="bfloat16"))
    assert first.weights["layers.0.weight"].dtype == torch.bfloat16
    second = train(f"resume={first.folder}", "trainer.max_steps=3", folder=first.folder)
    assert second.summary["steps"] == 3 and second.weights["layers.0.weight"].dtype == torch.float32


def test_settings_without_the_key_still_load(train):
    assert "couples samples" in log_of(train(*short("~trainer.check", *task("contrastive"))))
    train(*short("trainer.check=3"), ok=False).refused("trainer.check=3")


def test_a_data_key_that_nothing_uses_is_named(train):
    keys = "+data.smapler._target_=no.Such", "+data.sizes={few:40}", "+data.noise=0.5", "+data.noies=0.5"
    uses = "data.train.count=${data.sizes.few}", "+data.val.noise=${oc.select:data.noise,0}"
    warned = [line for line in log_of(train(*short(*keys, *uses))).splitlines() if "WARNING" in line]
    assert len(warned) == 2 and "data.smapler has no effect" in warned[0] and "data.noies" in warned[1]
