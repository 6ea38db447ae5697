"""The sliced last layer against torch's loss on the whole outputs."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from balanced.models.transformer import Transformer
from torch import nn
from torch.nn.utils import parametrizations, prune

from balanced.core.devices import CPU
from balanced.memory.chunked_loss import wide_head
from balanced.memory.tracker import MemoryTracker
from balanced.training.tasks import Classification


class Wide(nn.Module):
    def __init__(self, classes=40, bias=True):
        super().__init__()
        self.body, self.head = nn.Linear(3, 4), nn.Linear(4, classes, bias)

    def before_head(self, x):
        return self.body(x).tanh()

    def forward(self, x):
        return self.head(self.before_head(x))


def batch_for(model, rows):
    """A third of the targets are ignored, and a third are the model's best guess."""
    x = torch.randn(rows, 3).to(model.body.weight)
    best, kind = model(x).argmax(1), torch.arange(rows, device=x.device) % 3
    return x, torch.where(kind == 0, best, torch.randint_like(best, model.head.out_features)).masked_fill(
        kind == 2, -100
    )


def gradients(loss, model):
    return torch.autograd.grad(3 * loss, [weight for weight in model.parameters() if weight.requires_grad])


def assert_like_torch(model, batch, smoothing=0.0, task=None):
    logits = model(batch[0])
    expected = F.cross_entropy(logits, batch[1], reduction="sum", label_smoothing=smoothing)
    loss, count, metrics = (task or Classification(smoothing))(model, batch)
    torch.testing.assert_close(loss, expected, rtol=1e-12, atol=0)
    assert (count, metrics["accuracy"]) == ((batch[1] >= 0).sum(), (logits.argmax(1) == batch[1]).sum())
    if torch.is_grad_enabled():
        torch.testing.assert_close(gradients(loss, model), gradients(expected, model), rtol=1e-9, atol=1e-13)


@pytest.mark.parametrize("frozen", [None, "body", "head"])
def test_loss_accuracy_and_gradients_are_torchs(frozen):
    torch.manual_seed(0)
    for rows, bias, smoothing, training in itertools.product((1, 3, 5, 22), (True, False), (0.0, 0.2), (True, False)):
        model = Wide(bias=bias).double()
        if frozen:
            getattr(model, frozen).requires_grad_(False)
        assert wide_head(model) is model.head
        with torch.set_grad_enabled(training):
            assert_like_torch(model, batch_for(model, rows), smoothing)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("sure", [False, True])
def test_in_bf16_it_is_about_as_close_to_fp32_as_torchs_loss(device, smoothing, sure):
    torch.manual_seed(0)
    model = Wide(2000).to(device)
    x, y = batch_for(model, 600)
    if sure:  # the right class then has a probability of 0.9 to 0.99
        model.head.bias.data[0], y = 11, y.clamp(max=0)
    exact = gradients(F.cross_entropy(model(x), y, reduction="sum", label_smoothing=smoothing), model)
    with torch.autocast(device, torch.bfloat16):
        losses = (
            Classification(smoothing)(model, (x, y))[0],
            F.cross_entropy(model(x), y, reduction="sum", label_smoothing=smoothing),
        )
    torch.testing.assert_close(*losses, rtol=5e-3, atol=0)
    ours, theirs = (gradients(loss, model) for loss in losses)
    for a, b, truth in zip(ours, theirs, exact, strict=True):
        assert (a - truth).norm() <= 2 * (b - truth).norm() + 2**-8 * truth.norm()


def test_the_peak_is_the_size_of_the_outputs_and_not_three_times_that():
    model, peaks = Wide(4000), []
    batch = batch_for(model, 400)
    for net in model, nn.Sequential(model):
        with (count := MemoryTracker([CPU])).counting():
            Classification()(net, batch)[0].backward()
        peaks.append(count.peak[0] / (400 * 4000 * 4))
    assert peaks == pytest.approx([1, 3], abs=0.05)


class Capped(Wide):
    def forward(self, x):
        return super().forward(x).tanh()


class CappedAnew(Capped):
    before_head = Wide.before_head


@pytest.mark.parametrize(
    "meddle",
    [
        lambda model: setattr(model, "__class__", CappedAnew),
        lambda model: model.head.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)),
        lambda model: setattr(model, "__class__", Capped),
        lambda model: setattr(model, "forward", lambda x: Wide.forward(model, 2 * x)),
        lambda model: model.register_forward_pre_hook(lambda _, args: 2 * args[0]),
        lambda model: model.head.register_forward_hook(lambda _, args, out: 2 * out),
        lambda model: model.head.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],)),
        lambda model: prune.random_unstructured(model.head, "weight", 0.5),
        lambda model: parametrizations.weight_norm(model.head),
    ],
)
def test_whoever_changes_the_outputs_still_has_their_say(meddle):
    meddle(model := Wide().double())
    assert wide_head(model) is None
    assert_like_torch(model, batch_for(model, 7))


def test_a_narrow_head_a_global_hook_and_fp16_take_the_outputs_whole():
    assert wide_head(Wide(31)) is None
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert wide_head(Wide()) is None
    with torch.autocast("cpu", torch.float16):
        assert wide_head(Wide()) is None


@pytest.mark.parametrize("target", [40, -1])
def test_a_target_that_is_no_class_is_an_error(target):
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        Classification()(Wide(), (torch.randn(2, 3), torch.tensor([0, target])))


def test_a_masked_class_and_an_ignored_target_give_no_nan():
    model = Wide().double()
    model.head.bias.data[0] = -torch.inf
    assert_like_torch(model, (torch.randn(2, 3).double(), torch.tensor([5, -100])))


@pytest.mark.parametrize("option", ["retain_graph", "create_graph"])
def test_a_second_derivative_or_pass_is_refused_with_the_way_out(option):
    def twice(task):
        loss = task(model, batch_for(model, 4))[0]
        for _ in range(2 if option == "retain_graph" else 1):
            torch.autograd.grad(loss, model.head.weight, **{option: True})

    model = Wide()
    twice(Classification(sliced=False))
    with pytest.raises(RuntimeError, match=r"task\.sliced=false"):
        twice(Classification())


def test_the_compiler_gets_the_outputs_whole():
    model = Wide().double()
    compiled = torch.compile(Classification(), backend="aot_eager", fullgraph=True)
    assert_like_torch(model, batch_for(model, 9), task=compiled)


class Scaled(Transformer):
    before_head = Transformer.before_head

    def forward(self, ids):
        return 2 * super().forward(ids)


def test_check_finds_a_forward_that_does_more(cli):
    job = (
        "data=pydoc",
        "data.context=4",
        "model=transformer",
        "model.width=8",
        "model._target_=tests.training.test_chunked_loss.Scaled",
    )
    job += "parallel.devices=[cpu,cpu]", "trainer.batch_size=4"
    assert "forward is not head(before_head(...))" in cli("check", *job).out
    assert "OK: " in cli("check", *job, "+task.sliced=false").out
