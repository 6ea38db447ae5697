"""A researcher's parts for tests of callbacks and evaluation, and the plain loop that a run must equal."""

import json
import os
import signal
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

HERE, BATCH, CLASSES = "tests.support.research", 8, 3


def points(count, seed, classes=CLASSES, labelled=True):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator, dtype=torch.float64)
    y = (x[:, :classes] + torch.randn(count, classes, generator=generator)).argmax(1)
    return [(row, int(label)) if labelled else row for row, label in zip(x, y, strict=True)]


TRAIN, VAL, TEST = (30, 0), (37, 1), (21, 2)  # four steps an epoch, and short last batches


def tensors(part, classes=CLASSES):
    return torch.utils.data.default_collate(points(*part, classes))


class Net(nn.Module):
    graph_safe = True

    def __init__(self, classes=CLASSES, norm=False):
        super().__init__()
        self.body, self.head, self.temperature = nn.Linear(4, 6), nn.Linear(6, classes), 1.0
        self.norm = nn.BatchNorm1d(6) if norm else nn.Identity()
        with torch.no_grad():
            for i, weight in enumerate(self.parameters()):
                weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(i)) / 2)

    def forward(self, x):
        return self.head(self.norm(self.body(x)).tanh()) / self.temperature


class Penalised:
    graph_safe = True

    def __init__(self):
        self.weights, self.smoothing = {"penalty": 0.0}, torch.zeros(())

    def __call__(self, model, batch):
        logits = model(batch[0])
        loss = F.cross_entropy(logits, batch[1], reduction="sum") + self.weights["penalty"] * logits.square().sum()
        loss = loss - self.smoothing * logits.log_softmax(1).sum()
        return loss, len(logits), {"accuracy": (logits.argmax(1) == batch[1]).sum()}


def detector_like(model, batch):
    """It has a loss only in training mode."""
    loss, count, metrics = Penalised()(model, batch)
    return loss if model.training else None, count, metrics


class Meddler:
    """Does all that a callback may do, most of it once. With `main_only`, on rank 0 alone."""

    def __init__(self, main_only=False):
        self.main_only, self.evaluations = main_only, 0

    def on_start(self, run):
        run.model.body.requires_grad_(False)
        run.model.head.bias.data.zero_()

    def on_step(self, run):
        run.log("my/step", run.step)
        if self.main_only and not run.is_main:
            return
        if run.step == 3:
            run.model.body.requires_grad_(True)
        if run.step == 4:
            run.task.smoothing.fill_(0.02)
        if run.step == 5:
            run.model.temperature = 2.0
        if run.step == 10:
            run.task.weights["penalty"] = 0.1
        if run.step == 14:
            run.model.head.weight.requires_grad = False
        run.model.body.weight.data.clamp_(-0.6, 0.6)

    def on_evaluation(self, run, metrics):
        self.evaluations += 1
        with torch.no_grad():
            bias = run.model.head.bias
            bias.add_(metrics["loss"] / 10 * self.evaluations * bias.new_tensor([1, 0, -1]))

    def state_dict(self):
        return {"evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.evaluations = state["evaluations"]


class Noise:
    def on_step(self, run):
        with torch.no_grad():
            run.model.head.weight.add_(torch.randn_like(run.model.head.weight), alpha=0.01)


class Diary:
    """Appends each call to a file of its rank."""

    def _write(self, run, hook, *rest):
        with (run.folder / f"calls_{'main' if run.is_main else 'other'}.jsonl").open("a") as file:
            print(json.dumps([hook, run.step, run.epoch, run.total_steps, *rest]), file=file)

    def on_start(self, run):
        self._write(run, "start")

    def on_step(self, run):
        self._write(run, "step")

    def on_log(self, run, scalars):
        self._write(run, "log", sorted(tag for tag in scalars if tag.endswith("loss")))

    def on_evaluation(self, run, metrics):
        self._write(run, "evaluation", sorted(metrics))

    def on_end(self, run):
        run.log("my/last", torch.tensor(7.0))
        self._write(run, "end", (run.folder / "model.pt").exists())


def calls(folder, rank="main"):
    return [json.loads(line) for line in (folder / f"calls_{rank}.jsonl").read_text().splitlines()]


class Window:
    """Its state is of a type that `weights_only` refuses."""

    def on_step(self, run):
        pass

    def state_dict(self):
        return {"recent": deque([1.0], maxlen=3)}

    def load_state_dict(self, state):
        raise AssertionError("a checkpoint cannot hold it")


class Does:
    """Does one thing in one hook at one step. With `once`, a file's name, only in the first run that gets there."""

    def __init__(self, what, hook="on_step", at=None, once=None, other_rank=False):
        self.what, self.at, self.once, self.other_rank = what, at, once, other_rank
        setattr(self, hook, self.act)

    def act(self, run, *_):
        if self.at not in (None, run.step) or (self.other_rank and run.is_main):
            return
        if self.once:
            if Path(self.once).exists():
                return
            Path(self.once).touch()
        match self.what:
            case "stop":
                run.stop()
            case "kill":
                os.killpg(0, signal.SIGKILL)
            case "raise":
                raise KeyError("planted")
            case "new_head":
                run.model.head = nn.Linear(6, CLASSES)
            case "freeze_all":
                run.model.requires_grad_(False)
            case "unfreeze_norms":
                for module in run.model.modules():
                    if isinstance(module, nn.LayerNorm):
                        module.requires_grad_(True)
            case "eval":
                run.model.eval()
            case "log_text":
                run.log("my/text", "words")


def node(key, name, **settings):
    values = "".join(f",{k}:{json.dumps(v)}" for k, v in settings.items())
    return f"++{key}={{_target_:{HERE}.{name}{values}}}"


def dataset(part, which, **settings):
    return node(f"data.{part}", "points", count=which[0], seed=which[1], **settings)


def job(*overrides, classes=CLASSES, norm=False, task="Penalised"):
    """16 steps of AdamW at a fixed rate, on the samples in order. `task=None` leaves the default one."""
    return [
        *("~model", node("model", "Net", classes=classes, norm=norm)),
        *("~data", dataset("train", TRAIN, classes=classes), dataset("val", VAL, classes=classes)),
        *(["~task", node("task", task, **({} if task[0].isupper() else {"_partial_": True}))] if task else []),
        *("scheduler=none", "optimizer.lr=0.05", "optimizer.weight_decay=0.01", f"trainer.batch_size={BATCH}"),
        *("trainer.epochs=4", "trainer.shuffle=false", "trainer.precision=fp64", *overrides),
    ]


def metrics_of(model, task, part=VAL):
    mode = model.training
    with torch.no_grad():
        loss, count, sums = task(model.eval(), tensors(part))
    model.train(mode)
    return {"loss": loss.item() / count, "accuracy": sums["accuracy"].item() / count}


def plain_loop(callback=None, steps=16, eval_every=4, ema=None, norm=False, plateau=None):
    """The final weights, and each evaluation's metrics and weights by step."""
    model, task, (x, y) = Net(norm=norm).double(), Penalised(), tensors(TRAIN)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.01)
    schedule = plateau and torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
    average = ema and AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(ema), use_buffers=True)
    run, evaluations = SimpleNamespace(model=model, task=task, is_main=True, log=lambda *_: None), {}
    if callback:
        callback.on_start(run)
    for run.step in range(1, steps + 1):
        rows = slice((run.step - 1) % 4 * BATCH, ((run.step - 1) % 4 + 1) * BATCH)
        loss, count, _ = task(model, (x[rows], y[rows]))
        optimizer.zero_grad()
        (loss / count).backward()
        optimizer.step()
        if callback:
            callback.on_step(run)
        if average:
            average.update_parameters(model)
            average.module.temperature = model.temperature
        judged = average.module if average else model
        if run.step % eval_every == 0 or run.step == steps:
            weights = {key: value.clone() for key, value in judged.state_dict().items()}
            evaluations[run.step] = SimpleNamespace(weights=weights, **(metrics := metrics_of(judged, task)))
            if schedule:
                schedule.step(metrics[plateau])
            if callback:
                callback.on_evaluation(run, metrics)
    return judged.state_dict(), evaluations


def assert_same_weights(got, expected):
    floats = [key for key, value in expected.items() if value.is_floating_point()]
    assert got.keys() == expected.keys()
    torch.testing.assert_close({k: got[k] for k in floats}, {k: expected[k] for k in floats}, rtol=0, atol=1e-9)
