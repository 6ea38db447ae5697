"""`balanced check` passes on the built-in models, and names the cause of planted faults."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from balanced.training.tasks import Classification
from tests.support import bugs
from tests.support.planted import Net, job

SMALL = ["parallel.devices=[cpu,cpu,cpu]", "trainer.batch_size=8"]
TEXT = ["data=pydoc", "data.context=4", "model.width=8"]
MODELS = {
    "cnn": ["model.width=4", "model.dropout=0.5"],
    "mlp": ["model.width=8"],
    "transformer": [*TEXT, "model.dropout=0.1"],
    "lstm": [*TEXT, "model.layers=2", "model.dropout=0.1"],
    "resnet": ["model.width=4", "model.stages=2"],
}


class Coupled(Classification):
    def __call__(self, model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits - logits.mean(0), batch[1], reduction="sum"), len(logits)


class Mean(Classification):
    def __call__(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]), len(batch[1])


class FunctionalDropout(Net):
    def forward(self, x):
        return self.layers(F.dropout(x, 0.5, self.training))


class Tracking(Net):
    def __init__(self):
        super().__init__()
        self.peak = nn.Buffer(torch.zeros(6))

    def forward(self, x):
        self.peak.copy_(x.amax(0))
        return self.layers(x)


class SinglePrecision(Net):
    def forward(self, x):
        return self.layers(x.float())


class Initialising(Net):
    def __init__(self):
        super().__init__()
        self.shift, self.ready = nn.Parameter(torch.zeros(6)), nn.Buffer(torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.ready.fill_(True)
        return self.layers(x + self.shift)


class Teaching(Net):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(torch.zeros(3), requires_grad=False)

    def forward(self, x):
        self.teacher.data.lerp_(self.layers[-1].bias.data, 0.3)
        return self.layers(x) + self.teacher


class Redundant(nn.Sequential):
    """BatchNorm takes the first bias off again, so its gradient is all rounding."""

    def __init__(self, cast):
        super().__init__(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))
        self.cast = cast

    def forward(self, x):
        if self.cast == "inside":
            return self[2](self[1](self[0](x).float().double()))
        return super().forward(x.float() if self.cast == "input" else x)


class Normalised(torch.optim.SGD):
    """It couples tensors: each step has length `lr`."""

    def step(self, closure=None):
        grads = [w.grad for group in self.param_groups for w in group["params"] if w.grad is not None]
        length = nn.utils.get_total_norm(grads)
        for grad in grads:
            grad.div_(length)
        super().step()


def scripted(**settings):
    return torch.jit.script(Net(**settings).layers)


def assert_passes(result):
    assert result.status == 0 and "OK: " in result.out and "MISMATCH" not in result.out, result.out + result.err


@pytest.mark.parametrize("name", MODELS)
def test_built_in_models_pass(cli, name):
    result = cli("check", f"model={name}", *MODELS[name], *SMALL, "parallel.gpu0_bsz=1")
    assert_passes(result)
    assert "split 1, 4, 3" in result.out and "fp64" in result.out
    assert ("Dropout is off" in result.out) == any("dropout" in setting for setting in MODELS[name])


@pytest.mark.parametrize(
    "settings",
    [
        ["parallel=dp", "model=mlp", *SMALL],
        ["parallel=balanced_gather", "parallel.gpu0_bsz=0", *SMALL],
        ["parallel=ddp", "parallel.gpu0_bsz=1", "parallel.devices=[cpu,cpu]", "trainer.batch_size=8"],
        ["parallel=balanced", "model=mlp", "trainer.accumulate=2", *SMALL],
    ],
    ids=lambda settings: settings[0],
)
def test_strategies_pass_and_write_nothing(cli, tmp_path, settings):
    assert_passes(cli("check", *settings, "model.width=4"))
    assert not list(tmp_path.iterdir())


def test_a_model_that_cannot_run_in_fp64_is_checked_in_fp32(cli):
    result = cli("check", *job(*SMALL, "model._target_=tests.cli.test_check.SinglePrecision"))
    assert_passes(result)
    assert "batches in fp32" in result.out


UNEVEN, NORM = "parallel.gpu0_bsz=2", "+model.norm=true"
FAULTS = {
    "batchnorm under dp": (["parallel=dp", NORM], "BatchNorm, which dp"),
    "local batchnorm": (["parallel.batchnorm=local", NORM], "parallel.batchnorm=local"),
    "device 0's statistics": (["parallel.batchnorm=device0", NORM], "parallel.batchnorm=device0"),
    "batchnorm in micro-batches": (["trainer.accumulate=2", NORM], "one micro-batch at a time"),
    "coupled loss": (["task._target_=tests.cli.test_check.Coupled", NORM], "couples samples"),
    "mean loss": (["task._target_=tests.cli.test_check.Mean"], "a mean where a sum is due"),
    "functional dropout": (["model._target_=tests.cli.test_check.FunctionalDropout"], "dropout or other randomness"),
    "mean of means": (["parallel.reduction=mean_of_means", UNEVEN], "parallel.reduction=mean_of_means"),
    "written weight": (["model._target_=tests.cli.test_check.Initialising"], "forward writes the weight shift"),
    "buffer": (["model._target_=tests.cli.test_check.Tracking"], "a buffer that forward updates"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_fails_with_its_cause_alone(cli, name):
    settings, cause = FAULTS[name]
    result = cli("check", *job(*SMALL, *settings))
    causes = [line for line in result.out.splitlines() if line.startswith("Likely cause")]
    assert result.status == 1 and len(causes) == 1 and cause in causes[0], result.out + result.err
    assert ("peak" if name == "buffer" else "layers.0.weight") in result.out


@pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore:The .grad attribute")  # torch's own
def test_a_scripted_model_passes_unless_it_has_batchnorm(cli):
    settings = job(*SMALL, "model._target_=tests.cli.test_check.scripted")
    assert_passes(cli("check", *settings))
    result = cli("check", *settings, NORM)
    assert result.status == 1 and "Likely cause: model.2 is BatchNorm inside TorchScript" in result.out, result.out


@pytest.mark.parametrize(
    "settings",
    [
        ["model._target_=tests.cli.test_check.Teaching", "parallel.gpu0_bsz=0"],
        ["optimizer=sgd", "optimizer._target_=tests.cli.test_check.Normalised"],
        ["~optimizer", "+optimizer={_target_:torch.optim.LBFGS,max_iter:2}"],
        ["trainer.clip_norm=0.01", "optimizer=sgd"],
        *(
            ["model._target_=tests.cli.test_check.Redundant", f"+model.cast={cast}"]
            for cast in ("never", "inside", "input")
        ),
    ],
    ids=lambda settings: settings[-1],
)
def test_sound_optimizer_steps_pass(cli, settings):
    assert_passes(cli("check", *job(*SMALL, *settings)))


def test_an_optimizer_that_is_wrongly_sharded_fails(cli):
    with bugs.every_optimizer_is_sharded():
        result = cli("check", *job(*SMALL, "optimizer=sgd", "optimizer._target_=tests.cli.test_check.Normalised"))
    assert result.status == 1 and "Likely cause: the optimizer" in result.out, result.out


@pytest.mark.parametrize("cast", ["never", "input"])
def test_replicas_that_miss_the_optimizers_step_fail(cli, cast):
    with bugs.replicas_miss_new_weights():
        result = cli("check", *job(*SMALL, "model._target_=tests.cli.test_check.Redundant", cast=cast))
    assert result.status == 1 and "weight   2.weight" in result.out and "gradient " not in result.out, result.out


@pytest.mark.parametrize("strategy", ["balanced", "balanced_gather"])
def test_it_counts_the_rows_of_each_device(cli, strategy):
    assert "2, 3, 3 on the devices, and 8 on one" in cli("check", *job(*SMALL, UNEVEN, f"parallel={strategy}")).out


def test_rows_that_every_device_runs_fail_though_the_gradient_is_right(cli):
    with bugs.every_device_runs_the_whole_batch():
        result = cli("check", *job(*SMALL))
    assert result.status == 1 and "8, 8, 8 on the devices, and 8 on one" in result.out, result.out
    assert "run twice or never" in result.out and "gradient " not in result.out


def test_the_remedy_for_a_coupled_loss_works(cli):
    assert_passes(
        cli("check", *job(*SMALL, "task._target_=tests.cli.test_check.Coupled", "parallel=balanced_gather", UNEVEN))
    )


def test_a_loss_that_is_not_finite_is_not_blamed_on_the_strategy(cli):
    cli("check", *job(*SMALL, fault="nan")).refused("not finite on one device")


@pytest.mark.parametrize("setting", ["parallel.gpu0_bsz=-1", "parallel.gpu0_bzs=2", "parallel.split=[1,1,1]"])
def test_a_wrong_setting_is_refused(cli, setting):
    cli("check", *SMALL, setting).refused(setting.split("=")[0].removeprefix("parallel."))
