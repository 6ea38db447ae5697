"""The tests of `graphs="auto"`. They run on graphs that are recorded on the CPU, and on real ones."""

import array
import contextvars
import copy
import functools
import logging
import os
import re
import threading
import weakref
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from balanced import BalancedStep
from balanced.engine.cuda_graphs.cache import GraphCache
from balanced.engine.cuda_graphs.segments import SegmentedGraph
from tests.support import habits, spies
from tests.support.habits import HABITS, Net, Reversal, squares, trained, verdicts
from tests.support.scenarios import assert_same_state

WEIGHT, TABLE, ARRAY, SCALAR = 1.0, {"weights": [1.0]}, np.ones(1), torch.ones(())
VARIABLE, UNREAD = contextvars.ContextVar("weight", default=1.0), 0
SETTINGS = SimpleNamespace(weight=1.0, unread=0)


class Slotted:
    __slots__ = ("weight",)


SLOTTED, LOCAL = Slotted(), threading.local()


class Holder:
    def computed(self):
        return getattr(self, "WEIGHT".lower())


HELD, NUMBERS, VIEWED, MARK = Holder(), array.array("d", [1]), {"weight": 1.0}, pytest.MonkeyPatch()
PROXY, VIEW, READ_ONLY = weakref.proxy(HELD), VIEWED.values(), np.broadcast_to(ARRAY, 2)


@functools.cache
def cached_settings():
    return SimpleNamespace(weight=1.0)


def closure():
    weight = 1.0

    def set_weight(value):
        nonlocal weight
        weight = value

    return (lambda: weight), set_weight


OUTSIDE = {  # how a loss reads a weight, and how the loop sets it
    "global": (lambda: WEIGHT, lambda value: globals().update(WEIGHT=value)),
    "closure": closure(),
    "entry": (lambda: TABLE["weights"][0], partial(TABLE["weights"].__setitem__, 0)),
    "attribute": (lambda: SETTINGS.weight, partial(setattr, SETTINGS, "weight")),
    "computed name": (lambda: getattr(SETTINGS, "WEIGHT".lower()), partial(setattr, SETTINGS, "weight")),
    "other module": (lambda: habits.TURN, partial(setattr, habits, "TURN")),
    "slot": (lambda: SLOTTED.weight, partial(setattr, SLOTTED, "weight")),
    "array": (lambda: float(ARRAY[0]), ARRAY.fill),
    "host tensor": (lambda: SCALAR, SCALAR.fill_),
    "context variable": (VARIABLE.get, VARIABLE.set),
    "thread-local": (lambda: LOCAL.weight, partial(setattr, LOCAL, "weight")),
    "environment": (lambda: float(os.environ["WEIGHT"]), lambda value: os.environ.update(WEIGHT=str(value))),
    "buffer": (lambda: NUMBERS[0], partial(NUMBERS.__setitem__, 0)),
    "view of a dict": (lambda: sum(VIEW), partial(VIEWED.__setitem__, "weight")),
    "read-only view": (lambda: float(READ_ONLY[0]), ARRAY.fill),
    "proxy": (lambda: PROXY.weight, partial(setattr, HELD, "weight")),
    "computed name of its own": (HELD.computed, partial(setattr, HELD, "weight")),
    "computed name of an installed object": (lambda: getattr(MARK, "WEIGHT".lower()), partial(setattr, MARK, "weight")),
    "cached object": (lambda: cached_settings().weight, partial(setattr, cached_settings(), "weight")),
}


class Declared(Net):
    graph_safe = True


def declared_squares(model, x):
    return squares(model, x)


declared_squares.graph_safe = True


def spoilt_checks():
    """The replay in a check leaves wrong gradients."""

    def replay(self, exchange, real=SegmentedGraph.replay):
        real(self, exchange)
        for grad in () if exchange else threads.cache._grads():
            grad.add_(1)

    def check(self, *arguments, real=GraphCache._check):
        threads.cache = self
        return real(self, *arguments)

    threads, stack = threading.local(), ExitStack()
    stack.enter_context(mock.patch.object(SegmentedGraph, "replay", replay))
    stack.enter_context(mock.patch.object(GraphCache, "_check", check))
    return stack


class AutoGraphs:
    """A subclass has a fixture `devices`."""

    pytestmark = pytest.mark.filterwarnings("ignore::balanced.utils.errors.ReplicaWarning")

    @pytest.fixture(autouse=True)
    def _messages(self, caplog, monkeypatch):
        caplog.set_level(logging.INFO, "balanced")
        monkeypatch.setattr(habits, "TURN", habits.TURN)
        monkeypatch.setenv("WEIGHT", "1")

    @staticmethod
    def as_without_graphs(make, devices, **options):
        expected = trained(make, devices, False, **options)[1]
        step, state = trained(make, devices, "auto", **options)
        assert_same_state(state, expected)
        return step

    @pytest.mark.parametrize("options", [{}, {"accumulate": 2, "gpu0_bsz": 2, "sizes": (12, 12, 10), "steps": 13}])
    @pytest.mark.parametrize("norm", [False, True])
    def test_a_model_that_declares_nothing_is_replayed(self, devices, caplog, norm, options):
        step = self.as_without_graphs(partial(Net, norm=norm), devices, **options)
        assert [said[:16] for said in verdicts(caplog)] == ["CUDA graphs: yes"]
        with spies.calls_of("replica threads") as threads:
            step(torch.randn(options.get("sizes", [8])[0], 4, dtype=torch.float64))
        assert not threads.called

    @pytest.mark.parametrize("name", HABITS)
    def test_a_habit_is_named_once_and_changes_no_weight(self, devices, caplog, name):
        habit, message = HABITS[name]
        step = self.as_without_graphs(partial(Net, habit), devices)
        (said,) = verdicts(caplog)
        assert re.match(rf"CUDA graphs: no, \S*habits.py:\d+ .*{message}", said) and not spies.graph_count(step)

    def test_a_hook_that_collects_outputs_gets_them_all(self, devices):
        outputs = []

        def make():
            (model := Net()).first.register_forward_hook(lambda layer, x, y: outputs.append(y.detach()))
            return model

        trained(make, devices, "auto")
        assert len(outputs) == 10 * len(devices)

    def test_a_habit_of_one_shape_is_found(self, devices, caplog):
        make = partial(Net, lambda model, x: habits.late_global(model, x) if len(x) == 3 else x)
        self.as_without_graphs(make, devices, sizes=(8,) * 4 + (6,) * 10, steps=14)
        assert [said[:15] for said in verdicts(caplog)] == ["CUDA graphs: ye", "CUDA graphs: no"]

    def test_a_cache_that_is_filled_once_is_no_habit(self, devices):
        cache = {}

        def cached(model, x):
            return x * cache.setdefault(len(x), 1 / len(x))

        def between(step, number):
            cache.clear() if number == 0 else None

        assert spies.graph_count(self.as_without_graphs(partial(Net, cached), devices, between=between))

    @pytest.mark.parametrize("name", OUTSIDE)
    def test_a_change_between_steps_takes_effect_at_once(self, devices, name):
        read, write = OUTSIDE[name]

        def between(step, number):
            if number in (0, 5):
                assert not number or spies.graph_count(step) or not step._setup.graphs
                write(3.0 if number else 1.0)

        step = self.as_without_graphs(partial(Net, lambda model, x: x * read()), devices, between=between, steps=8)
        assert spies.graph_count(step)

    @pytest.mark.parametrize(("kind", "loss_fn"), [(Net, squares), (Declared, declared_squares)])
    def test_a_change_that_only_the_backward_pass_reads_takes_effect(self, devices, kind, loss_fn):
        def between(step, number):
            Reversal.strength = -1.0 if number > 4 else 1.0

        make = partial(kind, lambda model, x: Reversal.apply(x, False))
        assert spies.graph_count(self.as_without_graphs(make, devices, between=between, loss_fn=loss_fn))

    def test_a_value_that_changes_at_every_step_ends_in_eager_passes(self, devices, caplog):
        def between(step, number):
            SETTINGS.weight = 1 + number / 10

        step = self.as_without_graphs(partial(Net, lambda model, x: x * SETTINGS.weight), devices, between=between)
        (said,) = verdicts(caplog)
        assert re.search(r"no, SETTINGS.weight, which \S+:\d+ may read, keeps changing", said)
        assert not spies.graph_count(step)

    def test_what_the_pass_does_not_read_may_change(self, devices):
        def between(step, number):
            global UNREAD
            UNREAD = SETTINGS.unread = number
            SETTINGS.weight = float("2")  # another object, with the same value

        make = partial(Net, lambda model, x: x * SETTINGS.weight)
        assert spies.graph_count(self.as_without_graphs(make, devices, between=between))

    def test_more_shapes_than_graphs_cause_no_more_captures(self, devices, monkeypatch):
        monkeypatch.setattr("balanced.engine.cuda_graphs.cache._MOST_GRAPHS", 2)
        with spies.around_captures(section := mock.Mock(side_effect=nullcontext)):
            step = self.as_without_graphs(Net, devices, sizes=(4, 6, 8, 10), steps=20)
        assert spies.graph_count(step) == 4 and section.call_count <= 4 + 3 * len(devices)  # the rest are Adam's

    def test_shapes_that_never_repeat_end_in_eager_passes(self, devices, caplog, monkeypatch):
        monkeypatch.setattr("balanced.engine.cuda_graphs.policy._PATIENCE", 4)
        self.as_without_graphs(Net, devices, sizes=range(2, 14, 2), steps=6)
        assert "none was replayed in 4 steps" in verdicts(caplog)[-1]

    @pytest.mark.parametrize("writes", [False, True])
    def test_replays_are_audited_only_if_they_write(self, devices, writes):
        class Merging(Net):
            def forward(self, x):
                if writes:
                    self.last.bias.data.clamp_(-9, 9)
                return super().forward(x)

        def between(step, number):
            step._engine.replica_set.policy.left_alone = True  # as in a run with no callback

        step = self.as_without_graphs(Merging, devices, between=between)
        assert spies.graph_count(step) and step._engine.replica_set.coherence.auditing == writes
        step(torch.randn(6, 4, dtype=torch.float64))  # a new shape, so the Python runs
        assert step._engine.replica_set.coherence.auditing

    def test_a_frozen_teacher_outside_the_model_is_no_habit(self, devices):
        teacher = Net(norm=True).to(devices[0], torch.float64).eval().requires_grad_(False)

        def loss_fn(model, x):
            return (model(x) - teacher(x)).square().sum(), len(x)

        assert spies.graph_count(self.as_without_graphs(Net, devices, loss_fn=loss_fn))

    def test_an_edit_through_data_is_followed_as_without_graphs(self, devices):
        def between(step, number):
            if number > 8:
                step.module.last.weight.data.clamp_(-0.1, 0.1)

        self.as_without_graphs(Net, devices, loss_fn=lambda model, x: squares(model, x.data), between=between, steps=12)

    @pytest.mark.parametrize(("count", "graphs"), [(1, "auto"), (2, "auto"), (1, True)])
    def test_a_check_writes_to_the_weights_once(self, devices, count, graphs):
        def make():
            model = Net()
            model.teacher = copy.deepcopy(model.first).requires_grad_(False)
            return model

        def loss_fn(model, x):
            model.teacher.weight.data.lerp_(model.first.weight.data, 0.1)
            return squares(model, x + model.teacher(x))

        step, state = trained(make, devices[:count], graphs, loss_fn)
        assert_same_state(state, trained(make, devices[:count], False, loss_fn)[1])
        assert spies.graph_count(step)

    def test_hooks_on_a_weight_may_come_change_and_go(self, devices):
        held = {}

        def between(step, number):
            if number == 3:
                held.update(scale=2, handle=step.module.first.weight.register_hook(lambda grad: grad * held["scale"]))
            elif number == 6:
                held["scale"] = -1
            elif number == 9:
                held["handle"].remove()

        assert spies.graph_count(self.as_without_graphs(Net, devices[:1], between=between, steps=12))

    def test_a_tensor_outside_the_model_gets_its_gradient(self, devices):
        gain = torch.ones(4, device=devices[0])
        make = partial(Net, lambda model, x: x * gain)
        trained(make, devices[:1], "auto", between=lambda _, number: gain.requires_grad_(number == 6), steps=7)
        assert gain.grad is not None

    def test_a_name_that_a_model_computes_makes_no_other_object_count(self, devices):
        class Stages(Net):
            def forward(self, x):
                return getattr(self, "LAST".lower())(x) * SETTINGS.weight

        def between(step, number):
            SETTINGS.unread = number

        assert spies.graph_count(self.as_without_graphs(Stages, devices, between=between))

    @pytest.mark.parametrize("batchnorm", [False, True])
    def test_graphs_go_before_their_memory_ends_the_run_or_changes_its_result(self, devices, caplog, batchnorm):
        def eager_step(cache, *arguments, real=GraphCache._eager_step):
            if not cache.is_empty():
                raise torch.OutOfMemoryError("no room for activations beside the gradients of a graph")
            return real(cache, *arguments)

        with mock.patch.object(GraphCache, "_eager_step", eager_step):
            self.as_without_graphs(partial(Net, norm=batchnorm), devices, sizes=(12 if batchnorm else len(devices),))
        assert "too little for a pass" in verdicts(caplog)[-1] and "micro-batches" not in caplog.text

    def test_plain_values_of_a_batch_are_not_baked_in(self, devices):
        def loss_fn(model, batch):
            return squares(model, batch["x"] * batch.get("scale", 1) + batch.get("shift", 0))

        states = []
        for graphs in False, "auto":
            step = trained(Net, devices, graphs, loss_fn, steps=0)[0]
            for extra in [{"scale": 2}] * 4 + [{"scale": 3}, {"shift": 2}]:
                step({"x": torch.randn(8, 4, dtype=torch.float64), **extra})
            states.append(step.module.state_dict())
        assert_same_state(*states)

    @pytest.mark.parametrize("accumulate", [1, 2])
    @pytest.mark.parametrize("norm", [False, True])
    @pytest.mark.parametrize(
        ("habit", "message"),
        [
            (lambda model, x: x * x.sum().item(), r"cannot be captured \(\S*auto_graphs.py:\d+"),
            (lambda model, x: habits.SEEN.append(id(model)) or x * habits.SEEN.count(id(model)), "a replay differs"),
        ],
    )
    def test_a_false_declaration_ends_in_eager_passes(self, devices, caplog, habit, message, norm, accumulate):
        make = partial(Declared, habit, norm, 0.5 * (devices[0].type == "cuda"))
        step = self.as_without_graphs(make, devices, loss_fn=declared_squares, accumulate=accumulate, steps=6)
        (said,) = verdicts(caplog)
        assert re.search(message, said) and not spies.graph_count(step)

    @pytest.mark.parametrize("norm", [False, True])
    def test_a_replay_that_fails_its_check_leaves_the_eager_result(self, devices, caplog, norm):
        with spoilt_checks():
            self.as_without_graphs(partial(Net, None, norm, 0.5 * (devices[0].type == "cuda")), devices, steps=6)
        assert "a replay differs" in verdicts(caplog)[-1]

    @pytest.mark.parametrize("sizes", [(8,) * 4 + (6,) * 3, (6,) * 4 + (8,) * 3])
    def test_shapes_that_use_other_weights_end_in_eager_passes(self, devices, caplog, sizes):
        def make():
            model = Net(lambda model, x: model.extra(x) if len(x) == 4 else x)
            model.extra = torch.nn.Linear(4, 4)
            return model

        self.as_without_graphs(make, devices, sizes=sizes)
        assert "reach other weights" in verdicts(caplog)[-1]

    def test_bert_is_replayed_with_a_mask_and_equals_a_plain_loop(self, devices, caplog):
        transformers = pytest.importorskip("transformers")
        sizes = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.BertConfig(intermediate_size=8, **sizes)
        config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
        plain = transformers.BertForSequenceClassification(config).double()

        def loss_fn(model, batch):
            logits = model(input_ids=batch[0], attention_mask=batch[1]).logits
            return F.cross_entropy(logits, batch[2], reduction="sum"), len(logits)

        sgd = partial(torch.optim.SGD, lr=0.1)
        step, optimizer = (
            BalancedStep(copy.deepcopy(plain), loss_fn, sgd, devices, graphs="auto"),
            sgd(plain.parameters()),
        )
        for number in range(8):
            lengths = torch.randint(2, 7, (4, 1)) if number % 3 else torch.full((4, 1), 6)
            batch = torch.randint(20, (4, 6)), (torch.arange(6) < lengths).long(), torch.randint(2, (4,))
            step(batch)
            optimizer.zero_grad()
            (loss_fn(plain, batch)[0] / 4).backward()
            optimizer.step()
        assert [said[:16] for said in verdicts(caplog)] == ["CUDA graphs: yes"]
        assert caplog.text.count("draws other dropout masks") == 1
        torch.testing.assert_close(step.module.state_dict(), plain.state_dict(), rtol=0, atol=1e-9, check_device=False)
