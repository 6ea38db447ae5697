"""Every pair of options that can go together, through the command line, against a plain fp64 loop."""

import random
from contextlib import ExitStack
from functools import cache
from itertools import combinations, product

import pytest
import torch
import torch.nn.functional as F

from tests.support import spies
from tests.support.cpu_graphs import graphs_on_the_cpu, trainer_uses_graphs
from tests.support.matrix_model import COMPILE, Net
from tests.support.planted import Rows, job
from tests.support.separate import as_if_separate

pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler hides it, unless it is an error
OPTIONS = {
    "strategy": ["single", "dp", "balanced_gather", "balanced", "ddp", "fsdp"],
    "shares": ["even", "uneven", "first idle", "last idle", "auto"],
    "precision": ["fp64", "fp32", "bf16", "fp16"],
    **{switch: [False, True] for switch in ("graphs", "compile", "accumulate", "batchnorm", "resume")},
}
BATCH, STEPS = 16, 14  # enough to compile, capture, check and replay between the steps that a meter watches
SAMPLES = BATCH * STEPS - 7
TOLERANCE = {"fp64": 1e-9, "fp32": 1e-4, "bf16": 6e-2, "fp16": 1.5e-2}  # of how far training moved each tensor


def possible(case):
    """Without the options that a strategy ignores, which would count as covered and test nothing."""
    strategy = case["strategy"]
    return not (
        (case["graphs"] and strategy != "balanced")
        or (case["compile"] and strategy in ("dp", "balanced_gather", "fsdp"))
        or (case["shares"] != "even" and strategy in ("single", "dp"))
        or (case["batchnorm"] and strategy == "dp")
    )


def pairs(case):
    return set(combinations(case.items(), 2))


@cache
def every_case(devices):
    options = OPTIONS | {"devices": devices}
    return list(filter(possible, (dict(zip(options, values, strict=True)) for values in product(*options.values()))))


def pairwise(devices, seed=0):
    """Greedily. It starts where most mechanisms combine: graphs of compiled code, on an uneven split."""
    cases = random.Random(seed).sample(every_case(devices), len(every_case(devices)))
    busiest = {"shares": "uneven", "precision": "fp64", "graphs": True, "compile": True, "resume": False}.items()
    chosen = [next(case for case in cases if busiest <= case.items() and case["devices"] == each) for each in devices]
    candidates = [(pairs(case), case) for case in cases]
    missing = set().union(*(covered for covered, _ in candidates)).difference(*map(pairs, chosen))
    while missing:
        covered, case = max(candidates, key=lambda entry: len(entry[0] & missing))
        chosen.append(case)
        missing -= covered
    return chosen


def label(case):
    return "-".join(key if value is True else value.replace(" ", "_") for key, value in case.items() if value)


@cache
def reference(batchnorm, micro_batches):
    net, rows = Net(batchnorm).double(), Rows(SAMPLES)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    for x, y in zip(rows.x.double().split(BATCH), rows.y.split(BATCH), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(torch.cat([net(part) for part in x.tensor_split(micro_batches)]), y).backward()
        optimizer.step()
    val = Rows(101, seed=1)
    return net.state_dict(), F.cross_entropy(net.eval()(val.x.double()), val.y).item()


def overrides(case, devices):
    shares = {
        "even": [],
        "uneven": ["parallel.gpu0_bsz=2"],
        "first idle": ["parallel.gpu0_bsz=0"],
        "last idle": [f"parallel.split={[9, 7, 0] if len(devices) == 3 else [16, 0]}"],
        "auto": ["parallel.gpu0_bsz=auto"],
    }
    return [
        *("optimizer=sgd", "scheduler=none", "trainer.shuffle=false", f"data.train.count={SAMPLES}"),
        f"parallel={case['strategy']}",
        f"parallel.devices=[{','.join(devices)}]",
        f"parallel.graphs={case['graphs']}",
        f"trainer.compile={case['compile']}",
        f"trainer.precision={case['precision']}",
        f"trainer.accumulate={1 + case['accumulate']}",
        *shares[case["shares"]],
    ]


@pytest.fixture
def check(train, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", COMPILE)
    torch.compiler.reset()

    def run_and_compare(case, devices, *more):
        proof, first = tmp_path / "compiled", f"trainer.max_steps={3 if case['resume'] else STEPS}"
        settings = "model._target_=tests.support.matrix_model.build", *overrides(case, devices), first, *more
        with ExitStack() as stack:
            if case["devices"] == "separate":
                stack.enter_context(as_if_separate())
            replay = stack.enter_context(spies.calls_of("graph replay"))
            run = train(*job(*settings, batchnorm=case["batchnorm"], proof=str(proof)))
            if case["resume"]:
                train(f"resume={run.folder}", f"trainer.max_steps={STEPS}")

        summary, tolerance = run.summary, TOLERANCE[case["precision"]]
        state, val_loss = reference(case["batchnorm"], 1 + case["accumulate"])
        start, weights = Net(case["batchnorm"]).state_dict(), run.weights
        for name, expected in state.items():
            error, moved = ((tensor - expected).double().norm() for tensor in (weights[name], start[name]))
            assert error <= tolerance * moved, name
        assert summary["val_loss"] == pytest.approx(val_loss, rel=tolerance) and summary["steps"] == STEPS
        assert proof.exists() == case["compile"]
        assert replay.called == (case["graphs"] and (case["devices"] != "mixed" or summary["split"][0] > 0))
        assert summary["virtual"] == (case["devices"] == "virtual" and case["strategy"] != "single")

    yield run_and_compare
    torch.compiler.reset()


def slow_under_fsdp(case):
    return pytest.param(case, marks=[pytest.mark.slow] * (case["strategy"] == "fsdp"), id=label(case))


@pytest.mark.parametrize("case", list(map(slow_under_fsdp, pairwise(("virtual", "separate")))))
def test_on_the_cpu(check, case):
    if not case["graphs"]:
        return check(case, ["cpu"] * (2 if case["strategy"] in ("ddp", "fsdp") else 3))
    with graphs_on_the_cpu(), trainer_uses_graphs():
        check(case, ["cpu"] * 3, "parallel.recover=false")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::UserWarning:torch._inductor.*", "ignore:Attempting to run cuBLAS")
@pytest.mark.parametrize("case", pairwise(("virtual", "separate", "mixed")), ids=label)
def test_on_a_gpu(check, case):
    check(case, ["cuda:0", "cpu"] if case["devices"] == "mixed" else ["cuda:0"] * 3)
