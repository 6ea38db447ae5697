"""Recomputation gives the results of a plain loop, and is switched on where memory runs out."""

import gc
import pickle
import random
import weakref
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from balanced import BalancedStep
from balanced.memory import block_checkpoint
from balanced.memory.recompute import Recomputation
from balanced.memory.tracker import MemoryTracker
from balanced.strategies import BUILDERS
from balanced.training.task_wrappers import compiled
from balanced.training.tasks import Classification
from balanced.utils.errors import RunError, SettingError
from tests.support import stacks
from tests.support.cpu_graphs import RecordedGraph, graphs_on_the_cpu
from tests.support.planted import job as planted_job
from tests.support.ranks import in_ranks
from tests.support.scenarios import Scenario, assert_matches, assert_same_state, run
from tests.support.stacks import Stack, points, second_passes

pytestmark = pytest.mark.filterwarnings("ignore:The forward pass writes")
CPUS = [torch.device("cpu")] * 3
SGD = partial(torch.optim.SGD, lr=0.05)


@pytest.fixture(autouse=True)
def no_second_passes_yet():
    second_passes.clear()


def recomputed():
    return {device for device, count in second_passes.items() if count}


def recomputing(name, setting, only=None):
    def build(setup):
        recomputation = Recomputation(setup.module, setting, len(setup.devices), setup.world)
        recomputation.devices = frozenset(only or recomputation.devices)
        return BUILDERS[name](replace(setup, loss_fn=recomputation.around(setup.loss_fn), recomputation=recomputation))

    return build


def normed(**options):
    return Scenario(partial(Stack, stacks.Normed), points, sizes=(12, 7, 3), **options)


@pytest.mark.parametrize("only", [None, [1]])
@pytest.mark.parametrize("strategy", ["single", "balanced_gather", "balanced"])
def test_whole_batch_batchnorm_equals_a_plain_loop_on_uneven_and_empty_shares(strategy, only):
    scenario = normed(split=(1, 11, 0))
    assert_matches(run(strategy, scenario, CPUS, build=recomputing(strategy, True, only)), scenario)
    assert recomputed() or (only and strategy == "single")
    assert strategy != "balanced" or recomputed() == set(only or [0, 1])


def test_data_parallel_recomputes_in_its_replicas():
    scenario = Scenario(Stack, points, sizes=(12, 2))
    assert_matches(run("dp", scenario, CPUS, build=recomputing("dp", True)), scenario)
    assert second_passes.total() == 3 * (3 + 2)


RANKS = {
    "all": (normed(split=(1, 11, 0)), True, {0, 1}),
    "one row too large": (Scenario(partial(stacks.short_of_memory, rank=1), points, sizes=(6, 5)), "auto", {1}),
    "batchnorm": (Scenario(partial(stacks.short_of_memory, 2, True, 2), points, sizes=(12, 9)), "auto", {2}),
}


CASES = [(strategy, *case) for strategy in ("ddp", "fsdp") for case in RANKS.values()]


def in_each_rank(devices, world):
    results = []
    for strategy, scenario, setting, _ in CASES:
        second_passes.clear()
        results.append((run(strategy, scenario, devices, world, recomputing(strategy, setting)), bool(recomputed())))
    return results


def test_ranks_recompute_all_or_only_where_memory_ran_out():
    ranks = in_ranks(in_each_rank, CPUS)
    for case, (_, scenario, _, expected) in enumerate(CASES):
        assert {rank for rank, results in enumerate(ranks) if results[case][1]} == expected
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):  # the reference has memory enough
            assert_matches(ranks[0][case][0], scenario)


def seeded():
    torch.manual_seed(3), random.seed(3), np.random.seed(3)


def batches(count=3, rows=9):
    generator = torch.Generator().manual_seed(1)
    return [points(rows, generator) for _ in range(count)]


def plain_loop(model, data, loss_fn=None):
    seeded()
    optimizer = SGD(model.parameters())
    for batch in data:
        optimizer.zero_grad()
        loss, count, *_ = (loss_fn or Classification())(model, batch)
        (loss / count).backward()
        optimizer.step()
    return model


def stepped(model, data, devices=1, loss_fn=None, **options):
    seeded()
    step = BalancedStep(model, loss_fn or Classification(), SGD, CPUS[:devices], **options)
    for batch in data:
        step(batch)
    return model


def twins(*args, **kwargs):
    return [(seeded(), Stack(*args, **kwargs).double())[1] for _ in range(2)]


@pytest.mark.parametrize(
    ("block", "call"),
    [
        (stacks.HostDraws, "plain"),
        (stacks.Counting, "twice"),
        (stacks.Spectral, "plain"),
        (stacks.Normed, "twice"),
        (stacks.InPlaceFirst, "plain"),
        (stacks.SavesNoInput, "added in place"),
        (stacks.Dense, "growing list"),
        (stacks.OwnCheckpoint, "plain"),
    ],
)
def test_a_block_that_is_hard_to_run_twice_equals_a_plain_loop(block, call):
    bare, model = twins(block, call)
    plain_loop(bare, batches())
    drawn = random.random(), np.random.rand()
    assert not recomputed()
    assert_same_state(stepped(model, batches(), recompute=True).state_dict(), bare.state_dict())
    assert recomputed() and drawn == (random.random(), np.random.rand())
    for name in "calls", "sizes":
        assert getattr(model.blocks[0], name, None) == getattr(bare.blocks[0], name, None)


def test_a_model_that_checkpoints_by_itself_is_recomputed_once():
    bare, model = twins(call="checkpointed")
    stepped(model, batches(), recompute=True)
    assert second_passes.total() == 3 * 3
    assert_same_state(model.state_dict(), plain_loop(bare, batches()).state_dict())


@pytest.mark.parametrize("rewinds", [True, False])
def test_dropout_draws_what_it_does_without_recomputation(rewinds):
    """A capture that is cut at BatchNorm cannot rewind the generator, and keeps what was drawn."""
    expected, model = twins(stacks.Dropping)
    stepped(expected, batches(), 3, gpu0_bsz=1)
    with mock.patch.object(block_checkpoint, "_capturing", lambda device: not rewinds):
        stepped(model, batches(), 3, gpu0_bsz=1, recompute=True)
    assert_same_state(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("graphs", [True, "auto"])
def test_graphs_replay_the_second_pass(graphs):
    bare, model = [(seeded(), stacks.short_of_memory(rows, norm=True).double())[1] for rows in (99, 0)]
    before = RecordedGraph.replays
    with graphs_on_the_cpu(), mock.patch.object(stacks, "_count", lambda: None):
        stepped(model, batches(6), 2, graphs=graphs, recompute=True)
    assert RecordedGraph.replays > before
    assert_same_state(model.state_dict(), plain_loop(bare, batches(6)).state_dict())


def test_only_the_inputs_of_blocks_are_kept_and_no_cast_of_a_weight():
    def held(on):
        task = Recomputation(model, on, 1).around(Classification())
        with (tracker := MemoryTracker(CPUS)).counting(), torch.autocast("cpu", torch.bfloat16):
            _loss = task(model, (torch.randn(64, 6), torch.zeros(64).long()))
            return tracker.live[0]

    model, inputs = Stack(layers=8, width=32, hidden=512), 8 * 64 * 32 * 2
    assert inputs < held(True) < 1.5 * inputs < held(False) / 10


def test_evaluation_keeps_no_cast_of_a_weight_either():
    def held(on):
        task = Recomputation(model, on, 1).around(Classification())
        with (tracker := MemoryTracker(CPUS)).counting(), torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            task(model, (torch.randn(2, 6), torch.zeros(2).long()))
            assert torch.is_autocast_cache_enabled()
            return tracker.live[0]

    model = Stack(layers=8, width=32, hidden=512)
    assert held(True) < held(False) / 100


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it after a graph break
@pytest.mark.parametrize(
    ("block", "backend"),
    [
        (stacks.Block, "eager"),
        pytest.param(stacks.Block, "inductor", marks=pytest.mark.slow),
        pytest.param(stacks.Normed, "aot_eager", marks=pytest.mark.slow),
        pytest.param(stacks.Counting, "aot_eager", marks=pytest.mark.slow),
    ],
)
def test_compiled_code_recomputes(block, backend):
    """The compiler checkpoints a block itself, unless that has side effects."""
    (bare, model), codes = twins(block), []

    def noting(graph, inputs):
        codes.append(graph.code)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    with mock.patch.object(torch, "compile", partial(torch.compile, backend=noting)):
        fast = compiled(Classification(), fixed_shapes=True, replicas=2)
    stepped(model, batches(rows=8), 1 if block is stacks.Counting else 2, fast, recompute=True)
    if block is stacks.Block:
        assert {code.count("higher_order.tag_activation_checkpoint(") for code in codes} == {3}
    else:
        assert recomputed()
    assert_same_state(model.state_dict(), plain_loop(bare, batches(rows=8)).state_dict())


def tiny_transformer(name, hidden_size=8):
    if name == "LoRA":
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(tiny_transformer("Llama"), peft.LoraConfig(r=2, lora_dropout=0.1))
    transformers = pytest.importorskip("transformers")
    shared = {"vocab_size": 20, "hidden_size": hidden_size, "num_hidden_layers": 2, "num_attention_heads": 2}
    kind, config = {
        "Llama": ("LlamaForCausalLM", shared | {"intermediate_size": 8, "attention_dropout": 0.1}),
        "Lfm2": ("Lfm2ForCausalLM", shared | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}),
        "GPT2": ("GPT2LMHeadModel", shared | {"n_positions": 8, "bos_token_id": 0, "eos_token_id": 0}),
        "Bert": ("BertForMaskedLM", shared | {"intermediate_size": 8}),
        "T5": ("T5ForConditionalGeneration", shared | {"d_kv": 4, "d_ff": 8, "decoder_start_token_id": 0}),
    }[name]
    seeded()
    return getattr(transformers, kind)(getattr(transformers, f"{name}Config")(**config)).double()


def own_loss(model, ids):
    return model(input_ids=ids, labels=ids).loss * len(ids), len(ids)


@pytest.mark.parametrize(
    "name", ["Llama", "GPT2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("Bert", "T5", "LoRA", "Lfm2"))]
)
def test_transformers_models_train_alike_with_dropout_and_their_cache(name):
    data = list(torch.randint(20, (2, 5, 6), generator=torch.Generator().manual_seed(0)))
    expected = stepped(tiny_transformer(name), data, 2, own_loss, gpu0_bsz=1)
    with mock.patch.object(block_checkpoint, "block_pass", wraps=block_checkpoint.block_pass) as passes:
        model = stepped(tiny_transformer(name), data, 2, own_loss, gpu0_bsz=1, recompute=True)
    assert sum(call.args[1] for call in passes.call_args_list) >= 2 * 2 * 2
    assert_same_state(model.state_dict(), expected.state_dict())


def test_a_pass_that_is_never_finished_frees_its_cache():
    model = tiny_transformer("Llama")
    output = Recomputation(model, True, 1).forward(model, torch.zeros(2, 3).long())
    keys = weakref.ref(output.past_key_values.layers[0].keys)
    gc.disable()
    try:
        del output
        assert keys() is None
    finally:
        gc.enable()


def test_the_module_keeps_no_trace():
    bare, model = twins(stacks.Normed)
    stepped(model, batches(), 2, recompute=True)
    copied = pickle.loads(pickle.dumps(model))
    assert [(type(m), list(vars(m))) for m in copied.modules()] == [(type(m), list(vars(m))) for m in bare.modules()]


def test_a_blocks_own_hook_runs_once_and_one_inside_it_is_named(caplog):
    (bare, model), seen = twins(), []
    model.blocks[0].register_forward_hook(lambda *_: seen.append("block"))
    model.blocks[1].up.register_forward_hook(lambda *_: seen.append("inside"))
    stepped(model, batches(), recompute=True)
    assert seen == ["block", "inside"] * 3 and second_passes.total() == 2 * 3
    assert caplog.text.count("Block is not recomputed") == 1 and "would run twice" in caplog.text
    assert_same_state(model.state_dict(), plain_loop(bare, batches()).state_dict())


class Decaying(stacks.Block):
    def middle(self, h):
        self.down.bias.data.mul_(0.9)
        return h.tanh()


class Clamping(stacks.Block):
    def middle(self, h):
        with torch.no_grad():
            self.down.bias.clamp_(-0.1, 0.1)
        return h.tanh()


def test_a_block_that_changes_a_weight_is_left_out_or_refused(caplog):
    bare, model = twins(Decaying)
    assert_same_state(stepped(model, batches(), recompute=True).state_dict(), plain_loop(bare, batches()).state_dict())
    assert "Decaying is not recomputed" in caplog.text
    with pytest.raises(RunError, match=r"Clamping changes a weight.*recompute=False"):
        stepped(twins(Clamping)[0], batches(), recompute=True)


def test_the_setting_is_checked_and_a_model_without_blocks_is_named(caplog):
    with pytest.raises(SettingError, match="recompute='yes' is not valid"):
        stepped(Stack(), [], recompute="yes")
    stepped(nn.Linear(6, 3).double(), batches(1), recompute=True)
    assert "recompute=true has no effect: Linear has no repeated blocks" in caplog.text


@pytest.mark.parametrize(
    ("most", "norm", "recomputes"), [(0, False, True), (2, False, False), (2, True, True), (99, True, False)]
)
def test_auto_recomputes_where_one_row_is_too_large_or_batchnorm_would_change(most, norm, recomputes, caplog):
    bare, model = [(seeded(), stacks.short_of_memory(rows, norm).double())[1] for rows in (99, most)]
    stepped(model, batches(), 2, recompute="auto")
    assert_same_state(model.state_dict(), plain_loop(bare, batches()).state_dict())
    assert bool(recomputed()) == recomputes
    assert caplog.text.count("from now on, every device recomputes the activations of 3 blocks") == recomputes
    assert ("micro-batches" in caplog.text) == (most == 2 and not norm)


def test_the_step_never_recomputes_unless_it_is_asked_to():
    with pytest.raises(RunError, match=r"one sample.*activation checkpointing \(recompute\)"):
        stepped(stacks.short_of_memory().double(), batches())


def test_a_resumed_run_goes_on_recomputing(train):
    job = planted_job("model._target_=tests.support.stacks.short_of_memory", "scheduler=none", "trainer.check=false")
    first = train(*job, "trainer.epochs=1")
    resumed = train(f"resume={first.folder}", "trainer.epochs=2", folder=first.folder)
    log = (first.folder / "train.log").read_text()
    assert log.count("Out of memory") == 1 and "As before, every device recomputes" in log
    assert resumed.summary["recomputing"] == [0, 1, 2]
    assert_same_state(resumed.weights, train(*job, "trainer.epochs=2", "parallel.recompute=true").weights)
