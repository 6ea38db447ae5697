"""Other libraries' models train as on one device and draw no warning, or else a message names what differs."""

import re
import warnings
from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch

from balanced import BalancedDataParallel, BalancedStep, along
from balanced.utils import pytree
from tests.support import zoo

ROWS, STEPS, RATE = 7, 2, 0.01
sgd = partial(torch.optim.SGD, lr=RATE, momentum=0.9)
LAYOUTS = [
    pytest.param(["cpu"] * 3, 1, id="uneven"),
    pytest.param(["cpu"] * 3, 0, id="idle"),
    pytest.param([0, 0, 0], 0, id="gpu-idle", marks=pytest.mark.gpu),
    pytest.param(["cpu", 0], 2, id="gpu-uneven", marks=pytest.mark.gpu),
]
every_layout = pytest.mark.parametrize(("devices", "gpu0_bsz"), LAYOUTS)
every_model = pytest.mark.parametrize("name", zoo.CASES)


def case_of(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pytest.importorskip(zoo.CASES[name].library)
    return zoo.CASES[name]


def groups(name):
    samples = zoo.samples(name, ROWS * STEPS)
    return [samples[start : start + ROWS] for start in range(0, len(samples), ROWS)]


def batches(name):
    return list(map(zoo.CASES[name].collate, groups(name)))


def plain_loop(model, task, batches):
    optimizer = sgd(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        torch.div(*task(model, batch)).backward()
        optimizer.step()


@cache
def reference(name):
    """The bare model's state before and after training, and then its loss on the first batch."""
    model, task = zoo.model(name), zoo.CASES[name].task
    start = {key: value.clone() for key, value in model.state_dict().items()}
    plain_loop(model, task, batches(name))
    with torch.no_grad():
        return start, model.state_dict(), torch.div(*task(model.eval(), batches(name)[0])).item()


def judge(name, entry_point, messages, state, loss):
    """Gaps are relative to how far a tensor moved. One whose gradient is 0 in theory moves by rounding alone."""
    case, (start, end, expected_loss) = zoo.CASES[name], reference(name)
    tolerance = 1e-4 if case.casts else 1e-9
    moved = {key: (end[key].double() - start[key].double()).norm() for key in end}
    gaps = {key: (state[key].cpu().double() - end[key].double()).norm() for key in end}
    floor = 1e-4 * max(moved.values())
    differing = {
        key: f"{gaps[key] / moved[key]:.1e}" for key in end if not gaps[key] <= tolerance * (moved[key] + floor)
    }
    if words := case.named.get(entry_point):
        assert differing and len(messages) == 1 and words in messages[0], messages
    else:
        assert not messages
        assert not differing and list(state) == list(end)
        assert loss == pytest.approx(expected_loss, rel=tolerance)


@contextmanager
def recorded():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        # torch says so once if the first op in one of autograd's threads is a matrix product, as under DataParallel.
        warnings.filterwarnings("ignore", "Attempting to run cuBLAS")
        yield (messages := [])
    messages += [str(each.message) for each in caught if issubclass(each.category, UserWarning)]


def on(device, batch):
    return batch.to(device) if hasattr(batch, "to") else pytree.map_tensors(lambda t: t.to(device), batch)


def collating(case, model, samples):
    return case.task(model, case.collate(samples))


@every_layout
@every_model
def test_wrapper(name, devices, gpu0_bsz):
    case, net = case_of(name), BalancedDataParallel(gpu0_bsz, zoo.model(name), devices).to(devices[0])
    data, task = [on(devices[0], batch) for batch in batches(name)], case.task
    if name == "clip_contrastive":
        with pytest.raises(ValueError, match=case.named["wrapper"]):
            task(net, data[0])
        return
    if name == "qwen2_vl":
        with pytest.raises(ValueError, match=r"pixel_values.*along"):
            task(net, data[0])
        data, task = groups(name), lambda net, group: (net.loss(partial(collating, case), along(0, group)), 1)
    with recorded() as messages:
        plain_loop(net, task, data)
        with torch.no_grad():
            loss = torch.div(*task(net.eval(), data[0])).item()
    judge(name, "wrapper", messages, net.module.state_dict(), loss)


@every_layout
@every_model
def test_step(name, devices, gpu0_bsz):
    case, data = case_of(name), batches(name)
    task = case.task
    if name == "qwen2_vl":
        data, task = [along(0, group) for group in groups(name)], partial(collating, case)
    elif case.collate is zoo.collated.zipped:
        data = [[along(0, part) for part in batch] for batch in data]
    with recorded() as messages:
        step = BalancedStep(zoo.model(name), task, sgd, devices, gpu0_bsz=gpu0_bsz)
        step.check(data[0])
        for batch in data:
            step(batch)
        loss = step.evaluate([data[0]])["loss"]
    judge(name, "step", messages, step.module.state_dict(), loss)


def run_harness(train, folder, name, strategy, devices, gpu0_bsz, *overrides):
    case_of(name)
    data = f"train: {{_target_: tests.support.zoo.samples, name: {name}, count: {ROWS * STEPS}}}\n"
    data += f"val: {{_target_: tests.support.zoo.samples, name: {name}, count: {ROWS}}}\n"
    files = {
        "data": f"{data}collate: {{_target_: tests.support.zoo.part, name: {name}, role: collate}}",
        "model": f"{{_target_: tests.support.zoo.model, name: {name}}}",
        "task": f"{{_target_: tests.support.zoo.part, name: {name}, role: task}}",
    }
    for group, text in files.items():
        (folder / "my" / group).mkdir(parents=True)
        (folder / "my" / group / "zoo.yaml").write_text(text)
    settings = f"""parallel={strategy} parallel.gpu0_bsz={gpu0_bsz} --config-dir my model=zoo data=zoo task=zoo
        optimizer=sgd optimizer.lr={RATE} scheduler=none trainer.epochs=1 trainer.batch_size={ROWS}
        trainer.precision=fp64 trainer.shuffle=false parallel.devices=[{",".join(map(str, devices))}]"""
    with recorded() as messages:
        run = train(*settings.split(), *overrides)
    messages += re.findall(r"Warning: .*", run.err)
    assert "trainer.check could not finish" not in run.out + run.err
    judge(name, "harness", messages, run.weights, run.summary["val_loss"])


@every_layout
@every_model
def test_harness(train, tmp_path, name, devices, gpu0_bsz):
    run_harness(train, tmp_path, name, "balanced", devices, gpu0_bsz)


@pytest.mark.parametrize(("name", "gpu0_bsz"), [("qwen2_vl", 2), ("gcn_batchnorm", 0), ("timm_efficientnet", 2)])
def test_harness_under_ddp(train, tmp_path, name, gpu0_bsz):
    run_harness(train, tmp_path, name, "ddp", ["cpu", "cpu"], gpu0_bsz)


@pytest.mark.parametrize("strategy", ["balanced", "balanced_gather", "ddp"])
@pytest.mark.parametrize(
    ("name", "task"),
    [("retinanet", "tests.support.collated.detection"), ("gcn_batchnorm", "tests.support.zoo.in_training")],
)
def test_a_task_that_calls_train_leaves_batchnorm_fixed_in_validation(train, tmp_path, name, task, strategy):
    own_task = f"task._target_={task}", "+task._partial_=true", "~task.name", "~task.role"
    run_harness(train, tmp_path, name, strategy, ["cpu", "cpu"], 2, *own_task)
