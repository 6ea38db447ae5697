"""`BalancedDataParallel` against the bare module."""

import copy
import gc
import io
import types
import weakref
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from balanced import BalancedDataParallel, along, whole
from balanced.core.devices import active_stream
from balanced.launch.spawn import run_in_children
from balanced.utils import torch_internals
from tests.support.scenarios import assert_same_state
from tests.support.wrapper_cases import batchnorm_orders_its_streams, check_random_case

CPUS = ["cpu"] * 3


@pytest.fixture(autouse=True)
def seeded_fp64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Does(nn.Module):
    """A linear layer, and a forward pass of the test's choosing."""

    def __init__(self, function, **more):
        super().__init__()
        self.linear, self.function = nn.Linear(4, 4), function
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)

    def scores(self, x):
        return self.linear(x).sum(1), [len(x)] * len(x)


def wrap(function, cap=2, **options):
    return BalancedDataParallel(cap, Does(function), CPUS, **options)


def assert_trains_alike(make, *args, cap=1, steps=2, **options):
    torch.manual_seed(0)
    bare = make()
    torch.manual_seed(0)
    net = BalancedDataParallel(cap, make(), CPUS, **options)
    for model in bare, net:
        torch.manual_seed(1)
        for _ in range(steps):
            output = model(*args)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
            optimizer.zero_grad()
            output.sin().sum().backward()
            optimizer.step()
    assert_same_state(net.module.state_dict(), bare.state_dict())


@pytest.mark.parametrize("seed", range(120))
def test_random_sizes_caps_devices_axes_and_nesting(seed):
    assert check_random_case(seed, lambda count: ["cpu"] * count)


@pytest.mark.parametrize(("rows", "cap", "shares"), [(7, 2, [2, 3, 2]), (1, 0, [1]), (1, 2, [1]), (8, 0, [4, 4])])
def test_the_cap_holds_and_rows_keep_their_order(rows, cap, shares, capfd):
    seen = []
    x = torch.randn(rows, 4)
    assert torch.equal(wrap(lambda _, x: seen.append(len(x)) or x * 1, cap)(x), x)
    assert seen == shares
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("devices", [["cpu"], None])
def test_one_device_or_none_calls_the_module_itself(devices):
    if devices is None and torch.cuda.device_count():
        pytest.skip("there is a GPU")
    module, x = Does(lambda self, x, mask: (self, x, mask)), torch.randn(5, 4)
    got = BalancedDataParallel(0, module, devices)(x, whole(x))
    assert got[0] is module and got[1] is x and got[2] is x


def test_the_mean_of_mean_losses_is_weighted_by_the_shares():
    net = BalancedDataParallel(1, Does(lambda _, x: (x.mean(), x.sum().unsqueeze(0))), ["cpu", "cpu"])
    x = torch.tensor([4.0, 0, 0, 0], requires_grad=True)
    mean, summed = net(x)
    assert mean.tolist() == [4, 0] and summed.sum() == 4
    assert mean.mean() == torch.mean(mean) == mean.float().mean(0) == 1 and (2 * mean + 1).mean() == 3
    mean.mean().backward()
    assert x.grad.tolist() == [0.25] * 4


def test_loss_inside_the_replicas_counts_targets():
    def loss_fn(model, x, y):
        return F.cross_entropy(model(x), y, reduction="sum"), (y != -100).sum()

    bare = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh())
    net = BalancedDataParallel(1, copy.deepcopy(bare), CPUS)
    x, y = torch.randn(7, 4), torch.tensor([-100, 0, -100, -100, 1, 2, 1])
    got, expected = net.loss(loss_fn, x, y=y), F.cross_entropy(bare(x), y)
    torch.autograd.backward([got, expected])
    assert got.item() == pytest.approx(expected.item(), rel=1e-12) and type(got) is torch.Tensor
    torch.testing.assert_close(net.module[0].weight.grad, bare[0].weight.grad, rtol=1e-9, atol=1e-14)
    with pytest.raises(TypeError, match="summed loss, count"):
        net.loss(lambda model, x: model(x).mean(), x)


def normed(*layers):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), *layers, nn.Linear(4, 2))


class NormThenAct(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


def current_index():
    return getattr(active_stream(), "index", None)


def twice(self, x):
    return self.norm(self.linear(self.norm(x).relu_()).tanh())


def checkpointed_twice(where, **options):
    def forward(self, x):
        x = self.linear(x).tanh()
        return checkpoint(twice, self, x, use_reentrant=False, **options) if where(x) else twice(self, x)

    return Does(forward, norm=nn.BatchNorm1d(4, track_running_stats=False))


def with_closures():
    module = Does(lambda self, x: self.bound(x)[0].unsqueeze(1) + self.closure(x) + self.plain[0](x) + self.table)
    module.bound, module.plain, module.table = module.scores, [module.linear], torch.arange(4.0)
    module.closure = lambda x: module.linear(x)
    return module


MODULES = {
    "batchnorm": lambda: normed(nn.BatchNorm1d(4)),
    "batchnorm subclass": lambda: normed(NormThenAct(4)),
    "batchnorm without weights or statistics": lambda: normed(
        nn.BatchNorm1d(4, affine=False, track_running_stats=False)
    ),
    "frozen batchnorm": lambda: normed(nn.BatchNorm1d(4).eval()),
    "torch's SyncBatchNorm": lambda: normed(nn.SyncBatchNorm(4)),
    "checkpointed batchnorm": lambda: Does(
        lambda self, x: checkpoint(self.inner, self.linear(x), use_reentrant=False),
        inner=normed(nn.BatchNorm1d(4, track_running_stats=False)),
    ),
    "batchnorm twice, checkpointed": lambda: checkpointed_twice(lambda x: True),
    "batchnorm twice, checkpointed by one replica": lambda: checkpointed_twice(lambda x: current_index() == 1),
    "batchnorm twice, checkpointed selectively": lambda: checkpointed_twice(
        lambda x: True, context_fn=partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    ),
    "batchnorm on batchnorm": lambda: Does(
        lambda self, x: self.b(y := self.a(x)).tanh() + y, a=nn.BatchNorm1d(4), b=nn.BatchNorm1d(4)
    ),
    "checkpointed reentrantly": lambda: Does(
        lambda self, x: checkpoint(self.linear, self.linear(x), use_reentrant=True)
    ),
    "own parameters": lambda: Does(lambda self, x: x @ next(self.parameters())),
    "parameter containers": lambda: Does(
        lambda self, x: x * self.many[0] + self.named["a"],
        many=nn.ParameterList([torch.randn(4)]),
        named=nn.ParameterDict({"a": torch.randn(4)}),
    ),
    "weight norm": lambda: normed(parametrizations.weight_norm(nn.Linear(4, 4))),
    "spectral norm": lambda: normed(parametrizations.spectral_norm(nn.Linear(4, 4))),
    "hooked spectral norm": lambda: normed(nn.utils.spectral_norm(nn.Linear(4, 4))),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(3), nn.Tanh(), nn.LazyBatchNorm1d()),
    "closures": with_closures,
    "attention": lambda: Does(
        lambda self, x: self.layer(x.unsqueeze(1)), layer=nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    ),
    "compiled": lambda: torch.compile(normed(), backend="eager"),
    "scripted": lambda: torch.jit.script(normed()),
}


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:.*torch.jit.script")  # torch's own
@pytest.mark.parametrize("cap", [0, 1])
@pytest.mark.parametrize("name", MODULES)
def test_layers_and_containers(name, cap):
    assert_trains_alike(MODULES[name], torch.randn(7, 4), cap=cap)


def test_reentrant_checkpointing_of_batchnorm_is_refused():
    module = Does(lambda self, x: checkpoint(self.norm, self.linear(x), use_reentrant=True), norm=nn.BatchNorm1d(4))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        BalancedDataParallel(1, module, CPUS)(torch.randn(6, 4)).sum().backward()


@pytest.mark.parametrize(
    "name", ["batchnorm", "batchnorm without weights or statistics", "batchnorm twice, checkpointed"]
)
def test_a_gradient_penalty_differentiates_twice(name):
    bare = MODULES[name]()
    net, x = BalancedDataParallel(1, copy.deepcopy(bare), CPUS), torch.randn(6, 4, requires_grad=True)
    for model in bare, net:
        slopes = torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()], create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()
    assert_same_state(gradients(net.module), gradients(bare))


def gradients(module):
    return {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("checkpointed", [False, True])
def test_checkpointing_frees_the_inputs_of_batchnorm(checkpointed):
    def inner(self, x):
        x = self.linear(x)
        inputs.append(weakref.ref(x.untyped_storage()))
        return self.norm(x)

    def forward(self, x):
        return checkpoint(inner, self, x, use_reentrant=False) if checkpointed else inner(self, x)

    inputs = []
    y = BalancedDataParallel(1, Does(forward, norm=nn.BatchNorm1d(4)), CPUS)(torch.randn(7, 4))
    assert [ref() is None for ref in inputs] == [checkpointed] * 3
    y.sum().backward()
    assert not any(ref() is not None for ref in inputs)


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("absent", [0, 2])
def test_a_replica_may_have_no_rows_for_batchnorm(absent, skips):
    def forward(self, x, chosen):
        y = self.linear(x).tanh()
        return y if skips and not chosen.any() else y.index_put([chosen], self.norm(y[chosen]))

    chosen = torch.arange(6) // 2 != absent
    assert_trains_alike(lambda: Does(forward, norm=nn.BatchNorm1d(4)), torch.randn(6, 4), chosen, cap=2)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
@pytest.mark.parametrize(
    ("kind", "shape", "layout"),
    [(nn.BatchNorm2d, (7, 4, 3, 3), torch.channels_last), (nn.BatchNorm3d, (7, 4, 3, 3, 3), torch.channels_last_3d)],
)
def test_batchnorm_keeps_the_layout_and_the_dtype(kind, shape, layout, dtype, tolerance):
    bare, seen = kind(4).float(), []
    bare.register_forward_hook(lambda _, x, y: seen.append((y.dtype, y.is_contiguous(memory_format=layout))))
    net, x = BalancedDataParallel(1, copy.deepcopy(bare), CPUS), torch.randn(shape).to(dtype, memory_format=layout)
    for model in bare, net:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            model(x).float().exp().sum().backward()
    assert seen == [(dtype, True)] * 4
    assert_same_state(gradients(net.module), gradients(bare), tolerance)


def test_gradients_do_not_depend_on_what_the_threads_did_before():
    def forward(self, x):
        for _ in range(500 * (current_index() == busy)):  # a thread numbers the nodes that it makes
            self.linear.bias.neg()
        x = self.linear(x)
        return torch.cat([norm(x) for norm in self.norms], 1).cumsum(1)

    module, x, runs = Does(forward, norms=nn.ModuleList(nn.BatchNorm1d(4) for _ in range(6))), torch.randn(9, 4), []
    for busy in range(3):  # noqa: B007
        net = BalancedDataParallel(None, copy.deepcopy(module), CPUS)
        net(x).sin().sum().backward()
        runs.append(net.module.linear.weight.grad)
    assert all(torch.equal(run, runs[0]) for run in runs)


class Ops(torch_internals.TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("batchnorm", "most"), [("sync", 130), ("local", 40)])
def test_what_a_batchnorm_layer_costs_the_host(batchnorm, most):
    def ops(layers):
        module = nn.Sequential(*(each for _ in range(layers) for each in (nn.BatchNorm1d(4), nn.Tanh())))
        net = BalancedDataParallel(None, module, CPUS, batchnorm=batchnorm)
        for _ in range(4):  # the first calls also compare the replicas
            net(torch.randn(9, 4))
        with torch_internals.dispatching([seen := Ops()]):
            net(torch.randn(9, 4)).sum().backward()
        return seen.count

    assert 0 < ops(3) - ops(2) <= most


def test_batchnorm_orders_its_streams():
    assert run_in_children(batchnorm_orders_its_streams, 1) == 4


def test_local_batchnorm_on_one_row_names_the_split():
    with pytest.raises(ValueError, match=r"split is \[1, 3, 3\].*batchnorm=sync"):
        BalancedDataParallel(1, nn.BatchNorm1d(4), CPUS, batchnorm="local")(torch.randn(7, 4))


def test_replicas_that_reach_different_batchnorm_layers_are_told_so():
    module = Does(lambda self, x: (self.a if len(x) == 1 else self.b)(x), a=nn.BatchNorm1d(4), b=nn.BatchNorm1d(4))
    with pytest.raises(RuntimeError, match="different BatchNorm layers"):
        BalancedDataParallel(1, module, CPUS)(torch.randn(7, 4))


@dataclass
class Output:
    logits: torch.Tensor
    hidden: tuple | None = None


def test_outputs_keep_their_types_and_plain_values_follow_the_rule():
    def forward(_, x, names):
        held = types.SimpleNamespace(layers=[x, x])
        return {
            "out": Output(x),
            "held": held,
            "same": ("net", 3),
            "differs": len(x),
            "rows": [n.upper() for n in names],
        }

    x = torch.randn(7, 4)
    got = wrap(forward)(x, list("abcdefg"))
    assert type(got["out"]) is Output and got["out"].hidden is None and torch.equal(got["out"].logits, x)
    assert torch.equal(got["held"].layers[1], x)
    assert (got["same"], got["differs"], got["rows"]) == (("net", 3), [2, 3, 2], list("ABCDEFG"))


def test_outputs_padded_to_different_lengths_are_named():
    with pytest.raises(
        ValueError, match=r"output\['states'\] has shapes \[\(2, 2\), \(3, 3\), \(2, 2\)\].*total_length"
    ):
        wrap(lambda _, x: {"states": x[:, : len(x)]})(torch.randn(7, 4))


@pytest.mark.parametrize(("rows", "options"), [(7, {}), (9, {}), (6, {"output_dim": (0, 1)})])
def test_an_lstms_state_has_its_own_axis(rows, options):
    lstm = nn.LSTM(4, 5, num_layers=2, batch_first=True)
    x, state = torch.randn(rows, 3, 4), (torch.randn(2, rows, 5), torch.randn(2, rows, 5))
    got = BalancedDataParallel(None, lstm, CPUS, **options)(x, along(1, state))
    torch.testing.assert_close(got, lstm(x, state), rtol=1e-9, atol=1e-14)


def test_packed_sequences_and_lists_of_lengths():
    lstm, x, lengths = nn.GRU(4, 5), torch.randn(6, 7, 4), [2, 6, 1, 3, 3, 5, 4]
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    (got, state), (expected, expected_state) = BalancedDataParallel(1, lstm, CPUS)(packed), lstm(packed)
    torch.testing.assert_close((pad_packed_sequence(got), state), (pad_packed_sequence(expected), expected_state))
    assert wrap(lambda _, x, n: torch.tensor(n))(x[0], along(0, lengths)).tolist() == lengths


def test_arguments_without_the_batchs_rows_go_whole():
    net = wrap(lambda _, weight, x, scale, mask: (x * weight * scale) @ mask)
    weight, scale, mask = torch.randn(1, 4), torch.tensor(2.0), torch.randn(4, 4)
    x = torch.randn(4, 4)
    with pytest.warns(UserWarning, match="has one row"):
        torch.testing.assert_close(net(weight, x, scale, whole(mask)), (x * weight * scale) @ mask)
    x = torch.randn(7, 4)
    with pytest.warns(UserWarning, match=r"balanced\.whole"):
        torch.testing.assert_close(net(whole(weight), x, scale, mask), (x * weight * scale) @ mask)
    with pytest.raises(ValueError, match="4 rows on the axis given to along"):
        net(whole(weight), x, scale, along(1, mask))


@pytest.mark.parametrize("threads", [False, True])
def test_replicas_run_in_the_callers_modes(threads):
    def forward(self, x):
        modes.append((self.linear(self.norm(x)).dtype, torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
        return x

    net = BalancedDataParallel(1, Does(forward, norm=nn.BatchNorm1d(4) if threads else nn.Identity()).float(), CPUS)
    for context, expected in [
        (torch.autocast("cpu", torch.bfloat16), (torch.bfloat16, True, False)),
        (torch.no_grad(), (torch.float32, False, False)),
        (torch.inference_mode(), (torch.float32, False, True)),
        (torch.enable_grad(), (torch.float32, True, False)),
    ]:
        modes = []
        with context:
            net(torch.randn(7, 4).float())
        assert modes == [expected] * 3


def test_other_methods_are_split_too():
    net, x = wrap(None), torch.randn(7, 4)
    scores, sizes = net.call("scores", x)
    torch.testing.assert_close(scores, net.module.scores(x)[0])
    assert sizes == [2, 2, 3, 3, 3, 2, 2]


@pytest.mark.parametrize("nested", [False, True])
def test_weights_load_with_or_without_the_prefix(nested):
    def make():
        net = BalancedDataParallel(1, normed(nn.BatchNorm1d(4)), CPUS)
        return nn.Sequential(net) if nested else net

    source = make()
    assert all("module." in key for key in source.state_dict())
    for state in source.state_dict(), {k.replace("module.", ""): v for k, v in source.state_dict().items()}:
        target, keys = make(), list(state)
        target.load_state_dict(state)
        assert_same_state(target.state_dict(), source.state_dict(), 0)
        assert list(state) == keys
    with pytest.raises(RuntimeError, match="Missing key"):
        target.load_state_dict({k: v for k, v in state.items() if "bias" not in k})


@pytest.mark.parametrize("threads", [False, True])
def test_a_replicas_exception_keeps_its_type_and_says_where(threads):
    def forward(self, x):
        if len(x) == 3 and self.fail:
            raise IndexError("planted")
        return self.norm(x)

    net = BalancedDataParallel(2, Does(forward, fail=True, norm=nn.BatchNorm1d(4) if threads else nn.Identity()), CPUS)
    with pytest.raises(IndexError, match=r"planted.*device 1 \(cpu\).*share of 3 of 7"):
        net(torch.randn(7, 4))
    net.module.fail = False
    assert net(torch.randn(7, 4)).shape == (7, 4)


def test_it_behaves_as_a_module():
    net, x, seen = BalancedDataParallel(1, normed(nn.BatchNorm1d(4), nn.Dropout()), CPUS), torch.randn(7, 4), []
    net(x)
    net.eval()
    torch.save(net, saved := io.BytesIO())
    saved.seek(0)
    for clone in copy.deepcopy(net), torch.load(saved, weights_only=False):
        torch.testing.assert_close(clone(x), net.module(x))
    net.module[0].register_forward_hook(lambda _, args, out: seen.append(len(out)))
    net.module[0].register_full_backward_hook(lambda _, ins, outs: seen.append(-len(outs[0])))
    net.register_forward_hook(lambda _, args, out: seen.append(len(out)))
    net.float()(x.float().requires_grad_()).sum().backward()
    assert sorted(seen[:3]) == [1, 3, 3] and seen[3] == 7 and sorted(seen[4:]) == [-3, -3, -1]
    assert "gpu0_bsz=1" in repr(net)


@pytest.mark.parametrize("cap", [0, 1])
def test_what_forward_changes_in_the_module_is_kept(cap):
    def forward(self, x):
        self.calls += 1
        self.total = self.total + 1
        return x

    module = Does(forward, calls=0, total=nn.Buffer(torch.zeros(())))
    net = BalancedDataParallel(cap, module, CPUS)
    net(torch.randn(7, 4)), net(torch.randn(7, 4))
    assert (module.calls, module.total) == (2, 2)


@pytest.mark.parametrize("threads", [False, True])
def test_dropout_masks_differ_and_follow_the_seed(threads):
    module = Does(
        lambda self, x: F.dropout(x) + 0 * self.norm(x), norm=nn.BatchNorm1d(64) if threads else nn.Identity()
    )
    net, x, runs = BalancedDataParallel(None, module, CPUS), torch.ones(3, 64), []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append(torch.cat([net(x), net(x)]))
    assert torch.equal(*runs) and len(runs[0].unique(dim=0)) == 6


def test_without_dropout_the_callers_random_stream_is_untouched():
    net, x = wrap(lambda self, x: self.linear(x)), torch.randn(7, 4)
    before = torch.get_rng_state()
    net(x)
    assert torch.equal(torch.get_rng_state(), before)


def test_replicas_are_freed_without_the_collector():
    def forward(self, x):
        weights.append(weakref.ref(self.linear.weight))
        return self.norm(self.linear(x))

    weights, net = [], BalancedDataParallel(0, Does(forward, norm=nn.BatchNorm1d(4)), CPUS)
    gc.disable()
    try:
        net(torch.randn(7, 4)).sum().backward()
        assert [ref() for ref in weights] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1, nn.ReLU()), "gpu0_bsz=-1"),
        ((nn.ReLU(), 2), "gpu0_bsz, module"),
        ((1, nn.ReLU(), [0, 99]), "does not exist"),
        ((1, nn.ReLU(), 0), "device_ids=0 is not a list"),
        ((1, nn.Sequential(BalancedDataParallel(1, nn.ReLU(), CPUS))), r"module\.0 is already"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        BalancedDataParallel(*arguments)


def test_a_module_on_the_wrong_device_raises_what_torch_does():
    with pytest.raises(RuntimeError, match=r"has a tensor on meta: call \.to\('cpu'\)") as raised:
        BalancedDataParallel(1, nn.Linear(4, 4, device="meta"), CPUS)(torch.randn(6, 4))
    assert isinstance(raised.value, ValueError)


def test_a_gradient_through_whole_batch_batchnorm_inside_a_replica_is_refused():
    def penalty(model, x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square().sum(), len(x)

    with pytest.raises(RuntimeError, match=r"create_graph=True.*on the output of net"):
        BalancedDataParallel(1, normed(nn.BatchNorm1d(4)), CPUS).loss(penalty, torch.randn(7, 4, requires_grad=True))


def test_the_trainer_of_transformers_is_told_that_uneven_shares_are_not_supported():
    with pytest.warns(UserWarning, match="Trainer of transformers is not supported"):
        wrap(lambda _, x, num_items_in_batch: x.sum() / num_items_in_batch, 0)(torch.ones(6), num_items_in_batch=6)


def test_scripts_can_unwrap_it_but_not_replace_its_stages():
    class Scattering(BalancedDataParallel):
        def scatter(self, inputs, kwargs, device_ids):
            raise NotImplementedError

    assert isinstance(wrap(None), nn.DataParallel)
    with pytest.raises(ValueError, match=r"Scattering\.scatter would never be called"):
        Scattering(1, nn.ReLU(), CPUS)


def test_transformer_xls_calls():
    def forward(_, data, target, *mems):
        return [data * target, *(torch.cat([old, data.unsqueeze(2)]) for old in mems or [torch.empty(0)] * 2)]

    for cap, columns in (2, 7), (None, 9), (0, 1):  # with 9 columns a share is as long as the list
        net, data, got, expected = wrap(forward, cap, dim=1), torch.randn(4, columns), [None], [None]
        for _ in range(2):
            got, expected = net(data, data, *got[1:]), forward(None, data, data, *expected[1:])
            torch.testing.assert_close(got, expected)


def test_one_row_beside_an_unmarked_mask_is_not_cut_in_silence():
    net, x, mask = wrap(lambda _, x, mask: x + mask.sum()), torch.randn(1, 4), torch.ones(4, 4)
    with pytest.warns(UserWarning, match="has one row"):
        net(x, mask)
    assert torch.equal(net(x, whole(mask)), x + 16)


def test_an_empty_tensor_is_not_the_batch():
    assert wrap(lambda _, empty, x: x * 0 + len(x))(torch.empty(0), torch.ones(7)).tolist() == [2, 2, 3, 3, 3, 2, 2]


def test_an_axis_is_used_or_refused():
    net, x = wrap(lambda _, x, lengths: torch.as_tensor(lengths)), torch.randn(7, 4)
    assert net(x, along(0, np.arange(7))).tolist() == list(range(7))
    with pytest.raises(ValueError, match="no such axis"):
        net(x, along(1, torch.arange(7)))
    with pytest.raises(ValueError, match="No input has an axis 2"):
        wrap(lambda _, x: x, dim=2)(x)


def test_flattened_rows_keep_their_order_or_are_refused():
    x = torch.randn(6, 3, 2)  # a share of 2 rows gives [6, 2], whose last axis looks like the batch
    with pytest.warns(UserWarning, match="output_dim"):
        assert torch.equal(wrap(lambda _, x: x.flatten(0, 1))(x), x.flatten(0, 1))
    assert torch.equal(wrap(lambda _, x: x.flatten(0, 1), output_dim=0)(x), x.flatten(0, 1))
    with pytest.raises(ValueError, match="no axis 1"):
        wrap(lambda _, x: x.flatten(), dim=1)(torch.randn(4, 7))


def test_a_list_of_losses_as_long_as_a_share_is_not_taken_for_rows():
    x = torch.randn(6, 4)
    mean, total = wrap(lambda _, x: [x.mean(), x.sum()])(x)
    torch.testing.assert_close((mean.mean(), total.sum()), (x.mean(), x.sum()))


def test_a_loss_per_replica_can_be_logged_and_saved():
    x = torch.randn(7, 4)
    loss = wrap(lambda _, x: x.mean(), 1)(x)
    torch.testing.assert_close(loss.data.mean(), x.mean())
    torch.save({"loss": loss}, saved := io.BytesIO())
    saved.seek(0)
    assert torch.load(saved, weights_only=True)["loss"].tolist() == loss.tolist()


def test_the_wrapper_can_be_called_from_compiled_code():
    bare, x = normed(nn.BatchNorm1d(4)), torch.randn(7, 4)
    net = torch.compile(BalancedDataParallel(1, copy.deepcopy(bare), CPUS), backend="eager")
    for model in bare, net:
        model(x).sin().sum().backward()
    torch.testing.assert_close(net.module[0].weight.grad, bare[0].weight.grad, rtol=1e-9, atol=0)
