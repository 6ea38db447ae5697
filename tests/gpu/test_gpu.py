"""What only a GPU can show: streams, graphs, autocast, NCCL and real copies between devices."""

import copy
import gc
import json
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from balanced.models.cnn import CNN
from balanced.models.lstm import LSTM
from balanced.models.transformer import Transformer
from torch import nn

from balanced import BalancedDataParallel, BalancedStep
from balanced.strategies.dp import torch_dp
from balanced.training.tasks import Classification
from balanced.utils.errors import SettingError
from benchmarks import links
from tests.engine.test_cuda_graphs import under_the_callers_autocast
from tests.support import spies
from tests.support.ranks import in_ranks
from tests.support.scenarios import (
    REPLAYED,
    SCENARIOS,
    assert_matches,
    assert_same_state,
    eventful_adam,
    in_layer_groups,
    run,
)
from tests.support.wrapper_cases import check_random_case

pytestmark = pytest.mark.gpu
LISTS = [
    pytest.param(["cuda:0"] * 3, id="virtual"),
    pytest.param(["cuda:0", "cpu", "cuda:0"], id="mixed"),
    pytest.param(["cpu", "cuda:0", "cuda:0"], id="cpu first"),
    pytest.param(["cuda:0", "cuda:1", "cuda:1"], id="separate", marks=pytest.mark.two_gpus),
]
GPUS = [torch.device("cuda:0")] * 3
ADAMW = partial(torch.optim.AdamW, lr=1e-3)


@pytest.mark.parametrize("devices", LISTS)
@pytest.mark.parametrize("strategy", ["single", "dp", "balanced_gather", "balanced"])
def test_strategies_are_exact(strategy, devices):
    for scenario in SCENARIOS.values():
        if not (strategy == "dp" and scenario.batchnorm):
            assert_matches(run(strategy, scenario, [torch.device(d) for d in devices]), scenario)


@pytest.mark.parametrize("devices", LISTS)
def test_the_wrapper_is_exact(devices):
    assert all(check_random_case(seed, lambda count: (devices * 2)[:count]) for seed in range(40))


def every_scenario(devices, world):
    dense = {name: each for name, each in SCENARIOS.items() if "sparse" not in name}  # NCCL takes no sparse tensors
    return {name: run("ddp", scenario, devices, world) for name, scenario in dense.items()}


@pytest.mark.parametrize(
    ("devices", "nccl"), [(["cuda:0"] * 3, False), (["cuda:0"] * 3, True), (["cuda:0", "cpu", "cuda:0"], False)]
)
def test_ddp_over_gloo_and_nccl(devices, nccl):
    for name, result in in_ranks(every_scenario, devices, nccl)[0].items():
        assert_matches(result, SCENARIOS[name])


def sparse_scenario(devices, world):
    with pytest.raises(SettingError) as refusal:
        run("ddp", SCENARIOS["sparse"], devices, world)
    return str(refusal.value)


def test_ddp_refuses_sparse_gradients_over_nccl():
    assert "model.embed.weight, as NCCL takes no sparse" in in_ranks(sparse_scenario, ["cuda:0"], True)[0]


@pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")  # from DataParallel's new threads
def test_our_dp_flow_agrees_with_torchs():
    scenario = replace(SCENARIOS["batchnorm, one row"], sizes=(12, 12, 8, 12))
    ours, theirs = run("dp", scenario, GPUS), run("dp", scenario, GPUS, build=torch_dp)
    assert_same_state(ours[0], theirs[0])
    assert ours[1] == pytest.approx(theirs[1], rel=1e-9)


def words(rows, tokens=16):
    return torch.randint(50, (rows, tokens)), torch.randint(50, (rows, tokens))


def pictures(rows):
    return torch.randn(rows, 1, 8, 8, dtype=torch.float64), torch.randint(10, (rows,))


@pytest.mark.parametrize("devices", LISTS)
@pytest.mark.parametrize(
    ("make", "batch", "options"),
    [
        (partial(Transformer, 50, 16, 32, dropout=0.2, tied=True), words, {"gpu0_bsz": 3, "accumulate": 2}),
        (partial(CNN, (1, 8, 8), 10, dropout=0.2), pictures, {"gpu0_bsz": 2, "batchnorm": "local", "clip_norm": 0.5}),
        (partial(CNN, (1, 8, 8), 10, dropout=0.2), pictures, {"gpu0_bsz": 1, "accumulate": 2}),
    ],
    ids=["transformer", "cnn", "cnn, whole batch"],
)
def test_graph_replay_equals_the_eager_step(make, batch, options, devices):
    results = []
    for graphs in False, True:
        torch.manual_seed(0)
        sgd = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
        step = BalancedStep(make().double(), Classification(), sgd, devices, graphs=graphs, **options)
        losses = []
        for rows in 13, 13, 13, 13, 8, 13, 8, 8, 13, 8:
            losses += [float(step(batch(rows))), step.evaluate(batch(11))["loss"]]
        assert (spies.graph_count(step) >= 3) == graphs
        results.append((step.module.state_dict(), losses))
    assert_same_state(results[1][0], results[0][0])
    assert results[1][1] == pytest.approx(results[0][1], rel=1e-9)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("graphs", [False, True, "auto"])
def test_a_step_shares_no_cast_weight_with_its_caller(precision, graphs):
    assert_same_state(*(under_the_callers_autocast(GPUS[0], precision, each) for each in (graphs, None)), 1e-6)


@pytest.mark.parametrize("path", [nullcontext, links.packed])
@pytest.mark.parametrize("gpu0_bsz", [None, 0])
def test_the_replayed_update_follows_whatever_happens_between_steps(gpu0_bsz, path):
    with path(), in_layer_groups(), spies.calls_of("optimizer graph capture") as capture:
        assert_same_state(eventful_adam(GPUS[0], True, gpu0_bsz), eventful_adam(GPUS[0], graphs=False), 1e-5)
    # At first, for the beta, for the state, if new graphs moved the gradients, and if the odd batch moved idle totals.
    assert 3 <= capture.call_count <= 4 + (gpu0_bsz == 0)


@pytest.mark.parametrize("path", [nullcontext, links.packed])
def test_the_replayed_update_skips_a_step_that_overflows_in_fp16(path):
    results = []
    for graphs in False, True:
        torch.manual_seed(0)
        with path(), spies.calls_of("optimizer graph capture") as capture:
            loss_fn = lambda m, x: (m(x).float().square().sum(), len(x))  # noqa: E731
            step = BalancedStep(nn.Linear(64, 64), loss_fn, ADAMW, GPUS, precision="fp16", graphs=graphs)
            for number in range(14):
                step(torch.randn(6, 64) * (1e5 if number in (0, 1, 2, 10) else 1))
        assert capture.call_count == graphs and step.state_dict()["scaler"]["scale"] == 128 / 2**4
        results.append(step.module.state_dict())
    assert_same_state(*results, 1e-5)


def test_replayed_graphs_do_not_share_dropout_masks():
    model = nn.Linear(4096, 1, bias=False)
    loss_fn = lambda m, x: (m(F.dropout(x)).sum(), 1)  # noqa: E731
    step = BalancedStep(model, loss_fn, partial(torch.optim.SGD, lr=1), [0, 0], graphs=True)
    moves = []
    for _ in range(6):
        before = model.weight.detach().clone()
        step(torch.ones(2, 4096))
        moves.append((before - model.weight.detach()).round())
    assert all(0.4 < (move == 1).float().mean() < 0.6 for move in moves)  # kept by exactly one of the two
    assert spies.graph_count(step) == 2 and not torch.equal(moves[-1], moves[-2])


def test_a_graph_that_would_skip_python_is_refused():
    calls = []

    def counting(model, x):
        calls.append(0)
        return model(x).square().sum() * len(calls), len(x)

    step = BalancedStep(nn.Linear(4, 4), counting, ADAMW, [0, 0], graphs=True)
    with pytest.raises(RuntimeError, match="differs from the eager step"):
        for _ in range(4):
            step(torch.randn(6, 4))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("devices", LISTS)
def test_replayed_steps_are_exact(devices, packed):
    """With `packed`, virtual devices on one card send packed copies on their second streams, as separate GPUs do."""
    with links.packed() if packed else nullcontext(), in_layer_groups():
        for scenario in REPLAYED.values():
            assert_matches(run("balanced", scenario, [torch.device(d) for d in devices], graphs=True), scenario)


class _Slow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        torch.cuda._sleep(50_000_000)
        return grad


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("graphs", [False, True])
def test_a_layer_group_is_sent_after_its_own_gradients_and_before_the_others(graphs, accumulate):
    """The GPU dawdles before the last layer's gradients, which the host is far ahead of, and before the first's."""

    def loss_fn(model, x):
        return _Slow.apply(model[1:](_Slow.apply(model[0](x)))).square().sum(), len(x)

    def timed(packed, send):
        send()
        sent.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))

    torch.manual_seed(0)
    plain, sgd = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))).double().cuda(), partial(torch.optim.SGD, lr=0.01)
    with links.packed(), in_layer_groups(), spies.around_bucket_copies(timed):
        step, batches = (
            BalancedStep(copy.deepcopy(plain), loss_fn, sgd, [0, 0], graphs=graphs, accumulate=accumulate),
            [],
        )
        for _ in range(6):
            torch.cuda.synchronize()
            sent = []
            batches.append(torch.randn(4, 8, dtype=torch.float64, device="cuda"))
            step(batches[-1])
    torch.cuda.synchronize()
    assert sent[0].elapsed_time(sent[2]) > 10  # of the 25 ms or more between the two
    for x in batches:
        plain.zero_grad()
        (plain(x).square().sum() / 4).backward()
        sgd(plain.parameters()).step()
    assert_same_state(step.module.state_dict(), plain.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_task_has_the_gradient_of_torchs_loss_under_autocast(dtype, smoothing):
    logits = (4 * torch.randn(300, 32000, device="cuda")).to(dtype).requires_grad_()
    targets = torch.randint(32000, (300,), device="cuda").masked_fill(torch.rand(300, device="cuda") < 0.2, -100)
    with torch.autocast("cuda", dtype):
        ours = Classification(smoothing)(nn.Identity(), (logits, targets))[0]
        theirs = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    torch.testing.assert_close(torch.autograd.grad(ours, logits), torch.autograd.grad(theirs, logits))


def capture_a_host_wait(devices, world):
    step = BalancedStep(nn.Linear(4, 4), lambda m, x: (m(x).sum() * x.sum().item(), 1), ADAMW, [0, 0], graphs=True)
    with pytest.raises(RuntimeError, match=r"cannot be captured.*graphs=False") as caught:
        for _ in range(3):
            step(torch.randn(6, 4))
    return str(caught.value)


def test_a_model_that_cannot_be_captured_says_so():
    assert ".item()" in in_ranks(capture_a_host_wait, ["cuda:0"])[0]  # a failed capture may spoil its process


@pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS")
def test_torchs_dp_runs_in_bf16():
    from balanced.base_strategy import Setup
    from balanced.core.split import Chunker
    from balanced.optim.update import Update

    seen, model = set(), nn.Linear(4, 3)
    model.register_forward_hook(lambda _, args, out: seen.add(out.dtype))
    setup = Setup(model, Classification(), ADAMW, GPUS, Chunker(3), Update("bf16"))
    torch_dp(setup).train((torch.randn(6, 4), torch.zeros(6).long()), 6)
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("entry", ["wrapper", "step"])
def test_an_lstm_trains_as_on_one_gpu(entry, flatten):
    torch.manual_seed(0)
    bare, sgd = LSTM(50, 16, layers=2).double(), partial(torch.optim.SGD, lr=0.5)
    if flatten:  # as code written for DataParallel does
        bare.register_forward_pre_hook(lambda model, _: model.rnn.flatten_parameters())

    def plain(model, batch):
        model.zero_grad()
        F.cross_entropy(model(batch[0].cuda()).flatten(0, 1), batch[1].cuda().flatten()).backward()
        sgd(model.parameters()).step()

    module = copy.deepcopy(bare)
    if entry == "wrapper":
        step = partial(plain, BalancedDataParallel(1, module, [0, 0, 0]).cuda())
    else:
        step = BalancedStep(module, Classification(), sgd, [0, 0, 0], 1)
    bare.cuda()
    for batch in [words(7) for _ in range(5)]:
        step(batch)
        plain(bare, batch)
    assert_same_state(module.state_dict(), bare.state_dict())


def test_the_wrapper_leaks_nothing_over_200_steps():
    net = BalancedDataParallel(2, CNN((1, 8, 8), 10).double(), [0, 0, 0]).cuda()
    optimizer, (x, y), held = ADAMW(net.parameters()), pictures(16), []
    for i in range(220):
        optimizer.zero_grad()
        F.cross_entropy(net(x), y.cuda()).backward()
        optimizer.step()
        if i in (19, 219):
            gc.collect()
            held.append(torch.cuda.memory_allocated())
    assert held[1] <= held[0]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "job",
    ["parallel=single", "parallel=dp", "parallel=balanced_gather", "parallel=balanced", "parallel=ddp", "model=mlp"],
)
def test_mixed_precision_trains(train, precision, job):
    run = train(
        job, f"trainer.precision={precision}", "parallel.devices=[0,0,0]", "parallel.gpu0_bsz=2", "trainer.epochs=5"
    )
    assert run.summary["val_accuracy"] > 0.93 and run.summary["memory_source"] == "allocator"
    assert run.summary["graphs"] == (job in ("model=mlp", "parallel=balanced"))


def test_memory_is_even_and_far_below_dps(train):
    dp, balanced = (
        train("experiment=memory", f"parallel={name}", "parallel.devices=[0,0,0,0]").summary
        for name in ("dp", "balanced")
    )
    assert balanced["graphs"] and balanced["imbalance"] <= 1.05
    assert max(balanced["peak_bytes"]) <= 0.4 * max(dp["peak_bytes"])


@pytest.mark.filterwarnings("ignore:TensorFloat32")
@pytest.mark.parametrize("job", ["parallel=single", "parallel=balanced", "parallel=ddp"])
def test_compiling_changes_nothing(train, job):
    common = "model=mlp", "trainer.precision=fp64", "trainer.max_steps=8", "parallel.devices=[0,0]"
    assert_same_state(train(job, *common, "trainer.compile=true").weights, train("parallel=single", *common).weights)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the compiler's, about the layers that it must leave out
def test_compiling_works_with_whole_batch_batchnorm(train):
    common = "trainer.precision=fp64", "trainer.max_steps=6", "parallel.devices=[0,0]"
    assert_same_state(train(*common, "trainer.compile=true").weights, train("parallel=single", *common).weights)


@pytest.mark.parametrize("job", ["parallel=single", "parallel=balanced", "parallel=ddp"])
def test_the_trace_holds_the_gpus_kernels(train, job):
    folder = train(job, "model=mlp", "parallel.devices=[0,0]", "trainer.max_steps=12", "trainer.profile=true").folder
    traces = [json.loads(path.read_text())["traceEvents"] for path in folder.glob("trace*.json")]
    assert len(traces) == (2 if job == "parallel=ddp" else 1)
    assert all(any(event.get("cat") == "kernel" for event in events) for events in traces)


def test_check_and_doctor(cli):
    assert "OK" in cli("check", "experiment=memory", "parallel.devices=[0,0]", "parallel.gpu0_bsz=2").out
    assert "OK" in cli("check", "data=pydoc", "model=lstm", "parallel.devices=[0,0]", "parallel.gpu0_bsz=2").out
    assert "No fault found" in cli("doctor", "--devices", "cuda:0,cpu").out


@pytest.mark.parametrize("strategy", ["balanced", "ddp"])
def test_a_run_resumes_on_other_devices(train, strategy):
    common = "model=mlp", "trainer.precision=fp64", "scheduler=none"
    first = train(
        *common,
        f"parallel={strategy}",
        "parallel.shard_optimizer=true",
        "parallel.devices=[0,0]",
        "trainer.max_steps=5",
    )
    train(f"resume={first.folder}", "parallel=balanced", "parallel.devices=[cpu,0,0]", "trainer.max_steps=10")
    assert_same_state(first.weights, train(*common, "parallel=single", "trainer.max_steps=10").weights)


@pytest.mark.two_gpus
@pytest.mark.parametrize("strategy", ["dp", "balanced_gather", "balanced", "ddp"])
def test_two_physical_gpus(train, strategy):
    common = "model=mlp", "trainer.precision=fp64", "trainer.max_steps=30"
    run = train(f"parallel={strategy}", "parallel.devices=[0,1]", "parallel.gpu0_bsz=5", *common)
    assert not run.summary["virtual"]
    assert_same_state(run.weights, train("parallel=single", *common).weights)
