"""What the trainer decides and says about CUDA graphs, on graphs that are recorded on the CPU."""

import copy
import random
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch

from balanced.checks.replay import find_habit
from balanced.optim.update import Update
from balanced.training import graphs
from balanced.training.language_tasks import CausalLM
from balanced.training.tasks import Classification
from tests.support import habits
from tests.support.cpu_graphs import RecordedGraph, graphs_on_the_cpu
from tests.support.habits import HABITS, Net, squares
from tests.support.research import assert_same_weights, job
from tests.support.scenarios import assert_same_state

WEIGHT = 1.0


def weighted(model, batch):
    loss, count, metrics = Classification()(model, batch)
    return loss * WEIGHT, count, metrics


class Anneal:
    """It touches neither the model nor the task."""

    def __init__(self, steps):
        self.steps = steps

    def on_start(self, run):
        global WEIGHT
        WEIGHT = 1.0

    def on_step(self, run):
        global WEIGHT
        WEIGHT *= 3 if run.step in self.steps else 1


def annealed(steps, *overrides):
    task, callback = f"{{_target_:{__name__}.weighted,_partial_:true}}", f"{{_target_:{__name__}.Anneal,steps:{steps}}}"
    settings = "parallel.devices=[cpu,cpu]", "parallel.recover=false", "trainer.check=false", *overrides
    return job("~task", f"+task={task}", f"+callbacks.anneal={callback}", *settings, task=None)


@pytest.fixture
def as_on_gpus():
    with graphs_on_the_cpu(), mock.patch.object(graphs, "_has_gpu", return_value=True):
        yield


@pytest.mark.parametrize(("steps", "replays"), [([7], True), (list(range(7, 16)), False)])
def test_a_callback_that_changes_a_global_leaves_no_stale_graph(train, as_on_gpus, steps, replays):
    before, run = RecordedGraph.replays, train(*annealed(steps))
    assert RecordedGraph.replays > before and "CUDA graphs: yes" in run.out
    assert run.summary["graphs"] is replays and ("WEIGHT, which" in run.summary["graphs_reason"]) != replays
    assert (run.out + run.err).count("CUDA graphs: no") == (not replays)
    assert_same_weights(run.weights, train(*annealed(steps, "parallel.graphs=false")).weights)


def test_a_short_run_tests_nothing(train, as_on_gpus):
    summary = train(*annealed([], "trainer.max_steps=3")).summary
    assert summary["graphs"] is False and "too short" in summary["graphs_reason"]


@pytest.mark.parametrize("name", HABITS)
def test_a_trial_finds_each_habit_and_leaves_no_trace(name):
    def traces():
        counts = habits.CALLS, list(habits.SEEN), repr(habits.TICKS), habits.Reversal.calls, model.calls
        return counts, float(model.ticks), habits.OWN.random(), random.random(), np.random.rand(), float(torch.rand(()))

    habit, message = HABITS[name]
    model, rows = Net(habit, norm=True), torch.randn(4, 4)
    weights = copy.deepcopy(model.state_dict())
    habits.reset()
    expected = traces()
    habits.reset()
    assert message in find_habit(model, squares, rows, Update())
    assert traces() == expected and all(weight.grad is None for weight in model.parameters())
    assert_same_state(model.state_dict(), weights, 0)


def test_a_trial_allows_what_only_the_cpu_would_read():
    def loss_fn(model, x):
        return (model(x) - torch.nn.functional.one_hot(x[:, :2].argmax(1), 2)).square().sum(), len(x)

    assert find_habit(Net(), loss_fn, torch.randn(4, 4), Update()) is None


def llama(lora=False):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=9, **sizes))
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, target_modules="all-linear"))
    return model


def from_timm(name, **options):
    return pytest.importorskip("timm").create_model(name, **options)


IDS, IMAGES = torch.ones(2, 4, dtype=torch.long), (torch.ones(2, 3, 32, 32), torch.tensor([0, 1]))
FOREIGN = {
    "llama": (llama, lambda model, ids: (model(input_ids=ids, labels=ids).loss, 1), IDS),
    "lora": (partial(llama, lora=True), CausalLM(), {"input_ids": IDS, "attention_mask": IDS}),
    "vit": (partial(from_timm, "vit_tiny_patch16_224", img_size=32, depth=1), Classification(), IMAGES),
    "resnet": (partial(from_timm, "resnet10t"), Classification(), IMAGES),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_other_peoples_models_have_no_habit(name):
    make, task, batch = FOREIGN[name]
    assert find_habit(make().train(), task, batch, Update()) is None
