"""Machines that we do not have, as far as one GPU can stand in for them: several GPUs, and old ones."""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import ROOT, planted
from tests.support.commands import run_all, torchrun
from tests.support.planted import job
from tests.support.scenarios import assert_same_state
from tests.support.separate import as_if_separate

SHORT = "trainer.precision=fp64", "trainer.max_steps=3"


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_run_in_emulated_bf16_says_so(train, precision):
    with mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)):
        run = train(*job("parallel.devices=[0,0]", f"trainer.precision={precision}", "trainer.max_steps=1"))
    assert run.err.count("use trainer.precision=fp16") == (precision == "bf16")


class SaysCuda(planted.Net):
    def forward(self, x):
        return super().forward(x + torch.zeros(6).cuda())


@pytest.mark.two_gpus
@pytest.mark.parametrize("options", ["parallel=single", "parallel.gpu0_bsz=auto", "trainer.workers=1"])
def test_a_run_on_gpu_1_leaves_gpu_0_alone(tmp_path, options):
    settings = job("model._target_=tests.integration.test_hardware.SaysCuda", "parallel.devices=[1,1]", options, *SHORT)
    script = (
        "import sys, torch, balanced.cli as c; sys.exit(c.main(sys.argv[1:]) or torch._C._cuda_hasPrimaryContext(0))"
    )
    statuses, output = run_all([[sys.executable, "-c", script, "train", *settings]], tmp_path)
    assert statuses == [0], output


@pytest.mark.gpu
def test_separate_gpus_report_each_cards_own_memory(train):
    with as_if_separate():
        run = train(*job("parallel.devices=[0,0]", *SHORT))
    tags = EventAccumulator(str(next(run.folder.rglob("events.*")).parent)).Reload().Tags()["scalars"]
    assert {"memory/used_mib/device1", "memory/reserved_mib/device1"} <= set(tags)
    assert run.summary["one_device_samples_per_s"] > 0 and not run.summary["virtual"]


class OverNccl(planted.Net):
    def __init__(self):
        super().__init__()
        assert dist.get_backend() == "nccl"


@pytest.mark.gpu
def test_torchrun_uses_nccl_where_no_gpu_is_shared(train, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    settings = job(
        "model._target_=tests.integration.test_hardware.OverNccl", "parallel=ddp", "parallel.devices=[0]", *SHORT
    )
    paths = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    statuses, output = run_all([["env", f"PYTHONPATH={paths}", *torchrun("--nproc-per-node=1"), *settings]], tmp_path)
    assert statuses == [0], output
    weights = torch.load(next(tmp_path.glob("outputs/*/*/model.pt")), weights_only=True)
    assert_same_state(weights, train(*job("parallel=single", *SHORT)).weights)
