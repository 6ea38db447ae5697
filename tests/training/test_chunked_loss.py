"""The chunked loss against torch's loss on the whole logits."""

import copy
import io
import itertools
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from balanced.core.devices import CPU
from balanced.memory.chunked_loss import chunks, stand_in
from balanced.memory.chunked_loss.heads import chunked
from balanced.memory.tracker import MemoryTracker
from balanced.training.tasks import Classification
from balanced.utils.errors import RunError
from balanced.utils.torch_internals import TorchDispatchMode

CLASSES, CHUNK = 41, 4


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "chunk_rows", lambda *_: CHUNK)


class Words(nn.Module):
    def __init__(self, classes=CLASSES, bias=True, tied=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(classes, 5), nn.Linear(5, classes, bias)
        self.temperature, self.offset = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.randn(1, classes))
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids).tanh())


def words(rows=3, tokens=7, **options):
    """A model and a batch. A third of the targets are ignored, and a third are the model's best guess."""
    torch.manual_seed(0)
    model = Words(**options).double()
    ids = torch.randint(model.head.out_features - 2, (rows, tokens))
    kind = torch.arange(ids.numel()).view_as(ids) % 3
    best = model(ids).argmax(-1).clamp(max=ids.max())
    return model, ids, torch.where(kind == 1, best, ids.flip(1)).masked_fill(kind == 2, -100)


class LogitRows(TorchDispatchMode):
    """The most rows of logits that any op has made."""

    def __init__(self, classes=CLASSES):
        super().__init__()
        self.classes, self.most = classes, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and result.size(1) == self.classes:
            self.most = max(self.most, len(result))
        return result


def outcome(loss_fn, model, *batch):
    """What `loss_fn` returns, and the gradients of its first result."""
    result = loss_fn(model, *batch)
    loss = result[0] if isinstance(result, tuple) else result
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return result, torch.autograd.grad(3 * loss, weights, allow_unused=True) if loss.requires_grad else ()


def assert_alike(loss_fn, model, *batch, in_chunks=None, reference=None):
    expected = outcome(reference or loss_fn, model, *batch)
    with LogitRows() as rows:
        found = outcome(chunked(loss_fn), model, *batch)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12, equal_nan=True)
    assert in_chunks in (None, rows.most <= CHUNK)


def ce(logits, targets, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), targets.reshape(-1), **options)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("frozen", [None, "embed", "head"])
def test_every_option_of_cross_entropy(small_chunks, reduction, frozen):
    weights = None, torch.rand(CLASSES, dtype=torch.float64)
    for bias, weight, smoothing, scaled in itertools.product((True, False), weights, (0.0, 0.2), (True, False)):
        model, ids, y = words(bias=bias, tied=bias and not frozen)
        if frozen:
            getattr(model, frozen).requires_grad_(False)

        def loss_fn(model, options, scaled=scaled, ids=ids, y=y):
            loss = ce(model(ids) / model.temperature if scaled else model(ids), y, **options)
            return (loss * torch.arange(1, 1 + loss.numel())).sum()

        options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
        assert_alike(loss_fn, model, options, in_chunks=True)
        with torch.no_grad() if bias else torch.inference_mode():
            assert_alike(loss_fn, model, options, in_chunks=True)


def accuracy_without_gradients(m, z, y):
    with torch.no_grad():
        best = z[:, :-1].argmax(-1)
    return ce(z, y), best


UNDERSTOOD = {
    "shifted": lambda m, z, y: ce(z[..., :-1, :].contiguous().view(-1, CLASSES), y[:, 1:]),
    "last token": lambda m, z, y: F.cross_entropy(z[:, -1], y[:, 0]),
    "masked rows": lambda m, z, y: F.cross_entropy(z[y >= 0], y[y >= 0]),
    "chosen rows": lambda m, z, y: F.cross_entropy(z[torch.arange(3), torch.tensor([1, 1, 4])], y[:, 0]),
    "padded vocabulary": lambda m, z, y: ce(z[:, 1:, :-2], y[:, 1:]),
    "transposed": lambda m, z, y: (F.cross_entropy(z.transpose(1, 2), y), z.argmax(2), z.permute(1, 0, 2).argmax(-1)),
    "permuted": lambda m, z, y: (F.cross_entropy(z.permute(1, 2, 0), y.T, reduction="none") * y.T).sum(),
    "module": lambda m, z, y: nn.CrossEntropyLoss(ignore_index=3)(z.flatten(0, 1), y.clamp(min=3).flatten()),
    "log-probabilities": lambda m, z, y: F.nll_loss(F.log_softmax(z, dim=-1)[:, 1:].transpose(1, 2), y[:, 1:]),
    "soft-capped": lambda m, z, y: ce(torch.tanh(z / 0.5) * 0.5, y),
    "negated": lambda m, z, y: (ce(-2 * z, y), z.argmax(-1), (-z).argmax(-1, keepdim=True)),
    "learned": lambda m, z, y: ce(m.temperature * (z + m.offset) - m.head.bias, y),
    "accuracy first": lambda m, z, y: (z.detach().argmax(-1), ce(z, y))[::-1],
    "accuracy without gradients": accuracy_without_gradients,
    "detached": lambda m, z, y: ce(z.detach() + m.offset, y),
    "two losses": lambda m, z, y: ce(z, y) + ce(z.to("cpu", torch.float64), y.flip(0)),
    "no target": lambda m, z, y: ce(z, torch.full_like(y, -100)),
    "masked class": lambda m, z, y: ce(z + torch.tensor([-torch.inf] + [0] * (CLASSES - 1)), y.where(y != 0, 1)),
    "underflow": lambda m, z, y: ce(z * 1e4, y),
}


@pytest.mark.parametrize("use", UNDERSTOOD)
def test_uses_that_need_no_logits(small_chunks, use):
    model, ids, y = words(tied=True)
    assert_alike(lambda model: UNDERSTOOD[use](model, model(ids), y), model, in_chunks=True)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, how):
        if how == "in place":
            ctx.mark_dirty(x.mul_(2))
        return {"view": lambda: x.view_as(x), "product": lambda: 2 * x}.get(how, lambda: x)()

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


class OwnLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, y):
        ctx.save_for_backward(z)
        return F.cross_entropy(z, y)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


def changed_in_place(m, z, y):
    copied, view = z * 2, z.view(-1, CLASSES)
    z[..., 0] = -3
    z.add_(m.offset)
    return ce(copied, y) + ce(view, y) + ce(Reversed.apply(z, "product"), y)


def detached_first(m, z, y):
    z = z + m.offset
    target, z = z.detach(), z * 2
    return (target.softmax(-1) * z).sum()


def changed_operands(m, z, y):
    offset = m.offset.detach().clone()
    chosen, targets = (z + offset)[y >= 0], y[y >= 0]
    offset.zero_()
    return chosen.sum() + F.cross_entropy(chosen, targets)


def hooked(m, z, y, after):
    loss = ce(z, y) if after else None
    z.register_hook(lambda grad: grad.clamp(min=0))
    return loss if after else ce(z, y)


def scripted(m, z, y):
    unit = torch.jit.CompilationUnit("def f(z, w):\n    z.mul_(w)\n    return z.logsumexp(-1).sum()\n")
    return unit.f(z, m.temperature.detach()) + ce(z, y)


def in_inference_mode(m, z, y):
    with torch.inference_mode():
        entropy = z.float().logsumexp(-1).sum().item()
    return ce(z, y), entropy


def assigned_to_data(m, z, y):
    kept = torch.zeros(1, dtype=z.dtype)
    kept.data = 0.1 * z.detach()
    return ce(z, y), kept


OTHERS = {
    "assigned to data": assigned_to_data,
    "inference mode": in_inference_mode,
    "second use": lambda m, z, y: ce(z, y) + z.logsumexp(-1).square().mean(),
    "first use": lambda m, z, y: z.logsumexp(-1).square().mean() + ce(z, y),
    "probabilities": lambda m, z, y: F.cross_entropy(z[0], z[1].softmax(-1)),
    "other axis": lambda m, z, y: (F.cross_entropy(z, torch.zeros(3, CLASSES).long()), z.argmax(1), z.argmax()),
    "not normalised": lambda m, z, y: F.nll_loss(z.log_softmax(2)[0] * 2, y[0]),
    "normalised over tokens": lambda m, z, y: F.nll_loss(z.log_softmax(1)[0], y[0]),
    "a class": lambda m, z, y: z[..., 0].sum() + z[:, :, None].sum(),
    "mixed rows": lambda m, z, y: F.cross_entropy(z.view(CLASSES, -1), torch.zeros(CLASSES).long()),
    "by row": lambda m, z, y: ce(z * y[..., None], y),
    "in a list": lambda m, z, y: ce(torch.cat(tensors=[z, z.double()]), y.repeat(2, 1)),
    "no rows": lambda m, z, y: ce(z[y > 99], y[y > 99], reduction="sum"),
    "returned": lambda m, z, y: (ce(z, y), {"logits": z, "view": z[0]}),
    "printed": lambda m, z, y: (ce(z, y), len(str(z.detach())), z.tolist(), copy.deepcopy(z.detach())),
    "pickled": lambda m, z, y: (pickle.loads(pickle.dumps(z.detach())), ce(z, y))[::-1],
    "in place": changed_in_place,
    "detached first": detached_first,
    "changed operands": changed_operands,
    "hook": partial(hooked, after=False),
    "hook after the loss": partial(hooked, after=True),
    "own loss": lambda m, z, y: OwnLoss.apply(z.flatten(0, 1), y.flatten()),
    **{
        f"function: {how}": lambda m, z, y, how=how: ce(Reversed.apply(z * m.temperature, how), y)
        for how in ("same", "view", "product")
    },
    "checkpoint": lambda m, z, y: checkpoint(ce, z, y, use_reentrant=False),
    "checkpoint of a closure": lambda m, z, y: checkpoint(lambda y: ce(z.tanh(), y), y, use_reentrant=False),
    "scripted": scripted,
    "func.grad": lambda m, z, y: torch.func.grad(lambda z: z.sin().mul_(2).sum())(z).sum(),
    "vmap": lambda m, z, y: torch.vmap(F.cross_entropy)(z, y).sum(),
}


@pytest.mark.parametrize("use", OTHERS)
def test_any_other_use_gets_the_real_logits(small_chunks, use):
    model, ids, y = words(tied=True)
    assert_alike(lambda model: OTHERS[use](model, model(ids), y), model)


@pytest.mark.filterwarnings("ignore:.*mark_dirty")
def test_a_function_may_change_the_logits_in_place():
    model, ids, y = words()
    assert_alike(lambda model: ce(Reversed.apply(model(ids) * 2, "in place"), y), model)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["head", "loss", "both"])
def test_activation_checkpointing(reentrant, part):
    def loss_fn(model):
        again, x = partial(checkpoint, use_reentrant=reentrant), model.embed(ids)
        if part == "both":
            return again(lambda x: ce(model.head(x), y), x)
        return ce(again(model.head, x), y) if part == "head" else again(ce, model.head(x), y)

    model, ids, y = words()
    other = copy.deepcopy(model)
    loss_fn(model).backward(), chunked(loss_fn)(other).backward()
    torch.testing.assert_close(*([w.grad for w in each.parameters()] for each in (other, model)))


def test_the_input_may_change_after_the_layer():
    def loss_fn(model):
        logits = model.head(x := model.embed(ids) * 2)
        return x.zero_().sum() + ce(logits, y)

    model, ids, y = words()
    model.head.requires_grad_(False)
    assert_alike(loss_fn, model)


def test_a_second_backward_pass_and_a_second_derivative(small_chunks):
    def penalised(loss_fn, model):
        loss = loss_fn(model)
        (first,) = torch.autograd.grad(loss, model.head.weight, retain_graph=True)
        (again,) = torch.autograd.grad(loss, model.head.weight, retain_graph=True)
        (slope,) = torch.autograd.grad(loss, model.head.weight, create_graph=True)
        return outcome(lambda _: loss + slope.square().sum(), model), first, again

    def loss_fn(model):
        return ce(model(ids)[:, 1:] / model.temperature, y[:, 1:], label_smoothing=0.1)

    model, ids, y = words(tied=True)
    torch.testing.assert_close(penalised(chunked(loss_fn), model), penalised(loss_fn, model), rtol=1e-9, atol=1e-12)


def test_logits_that_are_kept_are_ordinary_tensors_from_before_the_step():
    def loss_fn(model):
        model.kept = model(ids)
        return ce(model.kept, y)

    model, ids, y = words()
    expected = model(ids).detach().requires_grad_()
    ce(expected, y).backward()
    loss = chunked(loss_fn)(model)
    model.kept.retain_grad()
    loss.backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert type(model.kept) is torch.Tensor
    assert not vars(model.kept)
    torch.testing.assert_close((model.kept, model.kept.grad), (expected, expected.grad))


def test_the_model_is_left_as_it_was_even_after_an_error():
    def failing(model):
        copies.append(copy.deepcopy(model))
        torch.save(model, io.BytesIO())
        raise KeyError(model(ids))

    (model, ids, _), copies = words(), []
    before = dict(vars(model.head))
    with pytest.raises(KeyError):
        chunked(failing)(model)
    assert (type(model.head), vars(model.head)) == (nn.Linear, before)
    assert type(copies[0](ids)) is torch.Tensor


def gradient_by_logits(model, logits, y):
    return torch.autograd.grad(ce(logits, y), logits)


def gradient_by_real_logits(model, logits, y):
    return torch.autograd.grad(ce(logits, y) + logits.square().sum(), logits)


def weight_changed_unseen(model, logits, y):
    F.embedding(y.clamp(min=0), model.head.weight, max_norm=0.01)
    return ce(logits, y)


WRITES = {
    "through data": lambda weight, values: weight.data.copy_(values),
    "in place": lambda weight, values: torch.no_grad()(weight.copy_)(values),
    "assigned": lambda weight, values: setattr(weight, "data", values.clone()),
    "by index": lambda weight, values: weight.data.__setitem__(..., values),
    "as out": lambda weight, values: torch.mul(values, 1, out=weight.data),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_a_teacher_that_borrows_the_models_weights(small_chunks, write, training):
    def loss_fn(model):
        WRITES[write](model.head.weight, teacher)
        with torch.no_grad(), torch.device("cpu"):
            taught = model(ids)
        WRITES[write](model.head.weight, student)
        return ce(model(ids), taught.argmax(-1)), taught

    model, ids, _ = words()
    student, teacher = model.head.weight.detach().clone(), torch.randn_like(model.head.weight)
    with torch.set_grad_enabled(training):
        assert_alike(loss_fn, model)
    assert not torch.overrides.has_torch_function([ids])


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_weight_noise_that_is_taken_off_before_the_backward_pass(small_chunks, reduction):
    def loss_fn(model):
        model.head.bias.data += noise
        loss = ce(model(ids), y, reduction=reduction).sum()
        model.head.bias.data -= noise
        return loss

    (model, ids, y), noise = words(), torch.randn(CLASSES)
    assert_alike(loss_fn, model, in_chunks=True)


@pytest.mark.parametrize("use", [gradient_by_logits, gradient_by_real_logits, weight_changed_unseen])
def test_what_comes_too_late_is_refused_with_the_way_out(use):
    model, ids, y = words()
    with pytest.raises(RunError, match=r"trainer\.chunked_loss=false"):
        chunked(lambda model: use(model, model(ids), y))(model)


@pytest.mark.parametrize("target", [CLASSES, -1])
def test_a_target_that_is_no_class_is_an_error(target):
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        Classification()(Words(), (torch.tensor([0, 1]), torch.tensor([0, target])))


@pytest.mark.parametrize(
    ("meddle", "in_chunks"),
    [
        (lambda model: model.register_forward_hook(lambda _, args, out: out.tanh()), True),
        (lambda model: parametrizations.weight_norm(model.head), True),
        (lambda model: model.head.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],)), False),
        (lambda model: model.head.register_forward_hook(lambda _, args, out: 2 * out), False),
        (lambda model: setattr(model.head, "forward", lambda x: nn.Linear.forward(model.head, 2 * x)), False),
        (lambda model: prune.random_unstructured(model.head, "weight", 0.5), False),
    ],
)
def test_whoever_changes_the_layer_still_has_their_say(small_chunks, meddle, in_chunks):
    model, ids, y = words()
    meddle(model)
    assert_alike(lambda model: ce(model(ids), y), model, in_chunks=in_chunks)


def by_hand(model, batch):
    logits, y = model(batch[0]), batch[1]
    accuracy = (logits.argmax(-1) == y).sum()
    return ce(logits, y, reduction="sum", label_smoothing=0.1), (y >= 0).sum(), {"accuracy": accuracy}


@pytest.mark.parametrize(("sliced", "enabled"), [(True, True), (False, True), (True, False)])
def test_the_default_task_and_its_two_switches(small_chunks, sliced, enabled):
    model, *batch = words()
    task = chunked(Classification(0.1, sliced=sliced), enabled)
    assert_alike(task, model, batch, in_chunks=sliced and enabled, reference=by_hand)


def test_the_compiler_gets_one_graph():
    model, *batch = words()
    compiled = torch.compile(chunked(Classification(0.1)), backend="eager", fullgraph=True)
    torch.testing.assert_close(outcome(compiled, model, batch), outcome(by_hand, model, batch))


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:Dynamo does not know")  # of its graph breaks
@pytest.mark.parametrize("part", ["model", "loss"])
def test_a_part_that_the_user_compiled_gives_the_same(part):
    def backend(graph, _):
        graphs.append(graph)
        return graph

    (model, ids, y), graphs, counts = words(), [], []
    run = torch.compile(lambda model: model(ids), backend=backend) if part == "model" else lambda model: model(ids)
    loss = (
        torch.compile(lambda z: ce(z, y) + z.exp().mean(), backend=backend)
        if part == "loss"
        else partial(ce, targets=y)
    )
    for _ in range(3):
        found = outcome(chunked(lambda model: loss(run(model))), model)
        counts.append(len(graphs))
    torch.testing.assert_close(found, outcome(lambda model: loss(run(model)), model))
    assert part == "loss" or counts == [1, 1, 1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("smoothing", "sure"), [(0.0, False), (0.1, False), (0.0, True)])
def test_in_half_precision_it_is_about_as_close_to_fp32_as_torchs_loss(device, dtype, smoothing, sure, monkeypatch):
    def loss_fn(model, cast=True):
        with torch.autocast(device, dtype, enabled=cast):
            return 1024 * ce(model(ids).float(), y, label_smoothing=smoothing)

    monkeypatch.setattr(chunks, "chunk_rows", lambda *_: 32)
    model, ids, y = (each.to(device) for each in words(4, 80, classes=1000))
    if sure:  # the right class then has a probability above 0.99
        model.head.bias.data[0], y = 13, y.clamp(max=0)
    model.float()
    (exact, truths), (loss, theirs) = outcome(loss_fn, model, False), outcome(loss_fn, model)
    found, ours = outcome(chunked(loss_fn), model)
    assert abs(found - exact) <= abs(loss - exact) + 5e-4 * exact
    for a, b, truth in zip(ours, theirs, truths, strict=True):
        assert truth is None or (a - truth).norm() <= 2 * (b - truth).norm() + 2**-8 * truth.norm()


def peak(task, rows, training=True):
    model, *batch = words(rows, 128, classes=2000)
    with (count := MemoryTracker([CPU])).counting(), torch.set_grad_enabled(training):
        outcome(task, model, batch)
    return count.peak[0] / (128 * 2000 * 8)


@pytest.mark.parametrize("training", [True, False])
def test_more_tokens_add_next_to_no_memory(training):
    """The unit is one row's logits."""
    assert peak(Classification(sliced=False), 4, training) >= 8
    assert peak(Classification(), 4, training) < 2.3
    assert peak(Classification(), 12, training) < 2.5


@pytest.mark.parametrize("loop", ["layer", "loss"])
def test_a_loss_for_each_token_does_not_hold_a_gradient_for_each(loop):
    def task(model, batch):
        x, y = model.embed(batch[0]).unbind(1), batch[1].clamp(min=0).unbind(1)
        logits = map(model.head, x) if loop == "layer" else map(model(batch[0]).transpose(0, 1).__getitem__, range(128))
        return sum(map(F.cross_entropy, logits, y))

    assert peak(chunked(task), 2) < 1.2 * peak(task, 2)


def halve_by_node(model):
    model.node = torch.autograd.graph.get_gradient_edge(model.head.weight).node
    model.node.register_prehook(lambda grads: (grads[0] / 2,))


BACKWARDS = {
    "plain": lambda m, loss: loss.backward(),
    "twice": lambda m, loss: (loss.backward(retain_graph=True), loss.backward()),
    "asked for": lambda m, loss: m.seen.extend(torch.autograd.grad(loss, m.head.weight)),
    "another asked for": lambda m, loss: m.seen.extend(torch.autograd.grad(loss, m.head.bias)),
    "only it": lambda m, loss: loss.backward(inputs=[m.head.weight]),
    "only another": lambda m, loss: loss.backward(inputs=[m.head.bias]),
    "hook": lambda m, loss: (m.head.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1)), loss.backward()),
    "frozen meanwhile": lambda m, loss: (m.head.weight.requires_grad_(False), loss.backward()),
    "hook on its node": lambda m, loss: (halve_by_node(m), loss.backward()),
}


@pytest.mark.parametrize("backward", BACKWARDS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("had", [None, torch.clone, torch.Tensor.to_sparse])
def test_a_tied_weights_gradient_however_it_is_asked_for(small_chunks, had, reduction, backward):
    def found(wrap):
        model, ids, y = words(tied=True)
        model.seen, weight = [], model.head.weight
        weight.grad = had and had(torch.ones_like(weight))
        weight.register_post_accumulate_grad_hook(lambda weight: model.seen.append(copy.deepcopy(weight.grad)))
        BACKWARDS[backward](model, 3 * wrap(lambda model: ce(model(ids), y, reduction=reduction).sum())(model))
        return model.seen, [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(found(chunked), found(lambda loss_fn: loss_fn), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_adding_to_a_tied_weights_gradient_takes_one_more_tensor_of_its_size(dtype):
    model, ids, y = words(1, 2, classes=20000, bias=False, tied=True)
    model.float()
    model.head.weight.grad = torch.zeros_like(model.head.weight)
    with (count := MemoryTracker([CPU])).counting():
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = chunked(lambda model: ce(model(ids), y))(model)
        loss.backward()
    assert count.peak[0] < 2.5 * model.head.weight.nbytes


def test_a_use_that_costs_the_memory_is_named_once(caplog, monkeypatch):
    monkeypatch.setattr(stand_in, "_WORTH_SAYING", 0)
    model, ids, _ = words(classes=1234)
    with caplog.at_level("INFO", "balanced"):
        for _ in range(2):
            chunked(lambda model: model(ids).logsumexp(-1))(model)
    assert caplog.text.count("1,234 outputs are computed whole, for logsumexp()") == 1
