"""The chunked loss in unchanged transformers models, and under each way to train."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from balanced.data.text import pydoc

from balanced import BalancedDataParallel, BalancedStep
from balanced.base_strategy import Setup
from balanced.core.split import Splitter
from balanced.memory.chunked_loss import chunks
from balanced.memory.chunked_loss.heads import chunked
from balanced.optim.update import Update
from balanced.strategies import BUILDERS
from balanced.utils import pytree
from tests.support.cpu_graphs import RecordedGraph, graphs_on_the_cpu
from tests.support.ranks import in_ranks
from tests.training.test_chunked_loss import CHUNK, LogitRows, by_hand, outcome, small_chunks, words  # noqa: F401

pytestmark = pytest.mark.usefixtures("small_chunks")
VOCABULARY, SGD = 101, partial(torch.optim.SGD, lr=0.5, momentum=0.9)
COMMON = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
GROUPED = COMMON | {"num_key_value_heads": 1, "head_dim": 8}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24}
ARCHITECTURES = {
    "LlamaForCausalLM": GROUPED | {"tie_word_embeddings": True},
    "Qwen2ForCausalLM": GROUPED,
    "Gemma2ForCausalLM": GROUPED | {"final_logit_softcapping": 0.3},
    "CohereForCausalLM": GROUPED,  # scaled logits
    "GraniteForCausalLM": GROUPED | {"logits_scaling": 3.0},
    "PhiForCausalLM": COMMON,  # a bias
    "GPTNeoXForCausalLM": COMMON,
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "OPTForCausalLM": COMMON | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "BloomForCausalLM": {"hidden_size": 16, "n_layer": 1, "n_head": 2},
    "BertForMaskedLM": COMMON,
    "RobertaForMaskedLM": COMMON,
    "EsmForMaskedLM": COMMON | {"mask_token_id": 2},  # adds a trained bias after the layer
    "T5ForConditionalGeneration": {"d_model": 16, "d_ff": 24, "d_kv": 4, "num_layers": 1, "decoder_start_token_id": 0},
    "BartForConditionalGeneration": BART,  # adds a buffer
}


def pretrained(name):
    kind = getattr(pytest.importorskip("transformers"), name)
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return kind(kind.config_class(**tokens, **ARCHITECTURES[name])).double().eval()


def own_loss(model, ids):
    return model(input_ids=ids, labels=ids.masked_fill(ids % 4 == 0, -100)).loss


def assert_chunked_alike(model):
    ids = torch.randint(3, VOCABULARY, (2, 9))
    expected = outcome(own_loss, model, ids)
    with LogitRows(VOCABULARY) as rows:
        found = outcome(chunked(own_loss), model, ids)
    tolerance = 1e-10 if found[0].dtype == torch.float64 else 2e-6  # many cast their logits to fp32
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    assert rows.most == CHUNK


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_model_that_takes_its_own_loss(name):
    assert_chunked_alike(pretrained(name))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_under_adapters_and_the_models_own_checkpointing():
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(pretrained("LlamaForCausalLM"), settings).double().train()
    assert_chunked_alike(model)
    model.gradient_checkpointing_enable()
    assert_chunked_alike(model)


def plain_steps(model, batch, steps):
    model = copy.deepcopy(model)
    optimizer = SGD(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss, count, _ = by_hand(model, batch)
        (loss / count).backward()
        optimizer.step()
    return model


def assert_step_is_exact(devices, **options):
    model, *batch = words(rows=7, tied=True)
    expected = plain_steps(model, batch, 6)
    step = BalancedStep(model, by_hand, SGD, devices, split=[0, 5, 2], chunked_loss=True, **options)
    for _ in range(6):
        step(batch)
    loss, count, metrics = pytree.map_tensors(torch.Tensor.item, by_hand(expected, batch))
    assert step.evaluate([batch]) == pytest.approx({"loss": loss / count, "accuracy": metrics["accuracy"] / count})
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-12, check_device=False)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_step_equals_a_plain_loop_on_uneven_and_empty_shares(accumulate):
    assert_step_is_exact(["cpu"] * 3, accumulate=accumulate)


@pytest.mark.parametrize("graphs", [True, "auto"])
def test_it_is_replayed(graphs):
    before = RecordedGraph.replays
    with graphs_on_the_cpu():
        assert_step_is_exact(["cpu"] * 3, graphs=graphs)
    assert RecordedGraph.replays > before


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True, "auto"])
def test_the_step_on_a_gpu(graphs):
    assert_step_is_exact(["cuda:0"] * 3, graphs=graphs)


@pytest.mark.parametrize("asked", [True, False])
@pytest.mark.parametrize("way", ["step", "wrapper"])
def test_the_library_takes_chunks_only_when_asked(way, asked):
    model, *batch = words(rows=7, tied=True)
    expected, options = plain_steps(model, batch, 1), {"chunked_loss": True} if asked else {}
    with LogitRows() as rows:
        if way == "step":
            BalancedStep(model, by_hand, SGD, ["cpu"] * 3, 0, **options)(batch)
        else:
            BalancedDataParallel(0, model, ["cpu"] * 3, **options).loss(by_hand, batch).backward()
            SGD(model.parameters()).step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-9, atol=1e-12)
    assert rows.most == (CHUNK if asked else 4 * 7)


def tied_runs(devices, world):
    """The weights after two steps in which a gradient does, or does not, reach the embedding."""
    found = {}
    for case in itertools.product(("ddp", "fsdp"), (1, 2), (False, True)):
        strategy, accumulate, cut = case
        model, *batch = tied_words(cut)
        splitter = Splitter(2, None, (2, 2), accumulate)
        trainer = BUILDERS[strategy](Setup(model, chunked(by_hand), SGD, devices, splitter, Update("fp64"), world))
        for _ in range(2):
            trainer.train([column.chunk(2)[world.rank] for column in batch], 4)
        with trainer.weights.collected():
            found[case] = copy.deepcopy(model.state_dict())
        trainer.close()
    return found


def tied_words(cut):
    model, *batch = words(rows=4, tied=True)
    if cut:
        model.embed.register_forward_hook(lambda _, args, output: output.detach())
    return model, *batch


def test_ranks_train_a_tied_weight_even_if_only_the_output_layer_reaches_it():
    for (_, _, cut), weights in in_ranks(tied_runs, ["cpu"] * 2)[0].items():
        model, *batch = tied_words(cut)
        torch.testing.assert_close(weights, plain_steps(model, batch, 2).state_dict(), rtol=1e-9, atol=1e-12)


def own_task(model, batch):
    return F.cross_entropy(model(batch[0]).transpose(1, 2), batch[1], reduction="sum"), batch[1].numel()


def few(**settings):
    return torch.utils.data.Subset(pydoc(**settings), range(12))


OWN_RUN = (
    *("model=lstm", "model.width=4", "data=pydoc", "data.context=8", "trainer.batch_size=12", "trainer.max_steps=2"),
    *("~task", "+task={_target_:tests.training.test_chunked_models.own_task,_partial_:true}", "trainer.precision=fp64"),
    *("optimizer=sgd", "trainer.check=false", "data.val._target_=tests.training.test_chunked_models.few"),
)


@pytest.mark.parametrize("strategy", ["balanced", pytest.param("ddp", marks=pytest.mark.slow)])
def test_a_run_with_a_task_of_ones_own(train, strategy, monkeypatch):
    monkeypatch.setattr(chunks, "chunk_rows", lambda *_: 256)
    job = *OWN_RUN, f"parallel={strategy}", "parallel.split=[0,9,3]"
    whole, ours = train(*job, "trainer.chunked_loss=false"), train(*job)
    torch.testing.assert_close(ours.weights, whole.weights, rtol=1e-9, atol=1e-12)
    assert ours.summary["peak_bytes"][1] < 0.7 * whole.summary["peak_bytes"][1]
