"""Machines that we do not have: several GPUs, old ones, and Windows. Where possible, torch's answers are mocked."""

import multiprocessing
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from balanced import BalancedStep
from balanced.cli import doctor
from balanced.core import devices
from balanced.launch import process_group, spawn
from balanced.training import planning
from balanced.training import setup as prepare
from balanced.training.tasks import Classification
from balanced.utils import torch_internals
from balanced.utils.errors import SettingError
from tests.launch.test_torchrun import run_all, torchrun
from tests.support import ROOT, planted
from tests.support.planted import job
from tests.support.processes import DEADLINE_S
from tests.support.scenarios import assert_same_state
from tests.support.separate import as_if_separate

GPUS = [torch.device("cuda", i) for i in range(3)]
SHORT = "trainer.precision=fp64", "trainer.max_steps=3"


def cards(name="A100", capability=(8, 0)):
    """Three GPUs, as far as questions about them go."""
    answers = {"device_count": 3, "get_device_name": name, "get_device_capability": capability}
    answers |= {"get_arch_list": ["sm_75", "sm_80"], "can_device_access_peer": True}
    return mock.patch.multiple(torch.cuda, **{key: mock.Mock(return_value=value) for key, value in answers.items()})


def test_several_gpus_are_used_once_each():
    with cards():
        assert devices.resolve_devices("auto") == GPUS and devices.resolve_devices(2) == GPUS[:2]
        with pytest.raises(SettingError, match="sees 3 GPUs"):
            devices.resolve_devices(4)
    assert devices.separate_gpus(GPUS) and not devices.separate_gpus([*GPUS, GPUS[0]])


def test_a_gpu_without_kernels_is_refused_with_advice():
    failure = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    model = nn.Linear(2, 2)
    with (
        cards("Tesla P100", (6, 0)),
        mock.patch.object(torch, "ones", side_effect=failure),
        pytest.raises(SettingError, match=r"cuda:2 \(Tesla P100, sm_60\), only for sm_75, sm_80.*cu126.*TORCH="),
    ):
        BalancedStep(model, Classification(), torch.optim.SGD, [2, 1])


@pytest.mark.parametrize(("name", "capability"), [("Tesla T4", (7, 5)), ("A100", (8, 0))])
def test_the_doctor_names_peer_links_and_emulated_bf16(cli, name, capability):
    answers = {"available": lambda _: 2**30, "require_kernels": mock.Mock(), "run_in_ranks": lambda *_: ""}
    copies = mock.patch.object(doctor.link_test, "copy_speed", return_value=1e9)
    with cards(name, capability), mock.patch.multiple(doctor, **answers), copies:
        out = cli("doctor", "--devices", "1,2").out
    assert "cuda:1 to cuda:2, peer to peer" in out and "virtual" not in out
    assert ("cuda:1 (Tesla T4)" in out and "use trainer.precision=fp16" in out) == (name == "Tesla T4")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_run_in_emulated_bf16_says_so(train, precision):
    with mock.patch("balanced.core.devices.torch.cuda.get_device_capability", return_value=(7, 5)):
        run = train(*job("parallel.devices=[0,0]", f"trainer.precision={precision}", "trainer.max_steps=1"))
    assert run.err.count("use trainer.precision=fp16") == (precision == "bf16")


def test_leaving_a_gpus_stream_does_not_set_the_gpu_before():
    """`cudaSetDevice` creates a context, and the GPU before is 0 in a program that never chose one."""
    calls = {"_cuda_getDevice": lambda: 0, "_cuda_getCurrentStream": lambda gpu: (0, gpu, 1)}
    calls |= {"_cuda_setStream": (streams := mock.Mock()), "_cuda_setDevice": (eager := mock.Mock())}
    with mock.patch.multiple(torch._C, create=True, **calls), mock.patch("torch.cuda._maybe_exchange_device") as lazy:
        torch_internals.switch_stream(SimpleNamespace(device_index=1, stream_id=7, device_type=1))()
    assert [call.kwargs["stream_id"] for call in streams.call_args_list] == [7, 0]
    assert lazy.call_args_list == [mock.call(0)] and not eager.called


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


class Collective(planted.Net):
    """It has torch's SyncBatchNorm, and a collective of its own, as a codebook has."""

    def __init__(self, layer=nn.SyncBatchNorm):
        super().__init__()
        self.layers[2] = layer(16)

    def forward(self, x):
        if dist.is_initialized() and self.training:
            dist.all_reduce(torch.ones(3, device=x.device))
        return super().forward(x)


def timed_on_rank_0():
    """A run takes device 0's speed only beside a GPU. This has it do so on the CPU."""

    def check_links(layout, world):
        speed = planning.one_device_speed(built[0], layout) if world.rank == 0 else None
        assert world.gather(speed)[0] > 0

    def make_setup(parts, *others, real=prepare.make_setup):
        built.append(parts)
        return real(parts, *others)

    built = []
    prepare.check_links, prepare.make_setup = check_links, make_setup
    return Collective(nn.BatchNorm1d)  # torch's refuses the CPU


@pytest.mark.parametrize(
    ("model", "listed"),
    [
        ("timed_on_rank_0", "cpu,cpu"),
        ("Collective", "cpu,cpu"),
        pytest.param("Collective", "cuda:0,cpu", marks=pytest.mark.gpu),
    ],
)
def test_a_probe_on_one_rank_runs_no_collective_with_the_others(train, model, listed):
    planned = ["parallel.memory_limit=1GiB"] * (listed == "cpu,cpu")
    settings = "parallel=ddp", f"parallel.devices=[{listed}]", f"parallel.timeout_s={DEADLINE_S}", *planned
    run = train(*job(f"model._target_=tests.integration.test_hardware.{model}", *settings, *SHORT))
    assert ("one_device_samples_per_s" in run.summary) == ("cuda" in listed)
    assert_same_state(run.weights, train(*job("parallel=single", *SHORT, norm=True)).weights)


class Limited(planted.Net):
    def forward(self, x):
        if len(x) > 8:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")
        return super().forward(x)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_one_device_is_timed_on_a_micro_batch_if_that_fits(train, accumulate):
    settings = (
        "model._target_=tests.integration.test_hardware.Limited",
        f"trainer.accumulate={accumulate}",
        "trainer.check=false",
    )
    with mock.patch.object(prepare, "make_setup", wraps=prepare.make_setup) as setup:
        train(*job(*settings, *SHORT))
    assert (planning.one_device_speed(*setup.call_args.args[:2]) is None) == (accumulate == 1)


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


def test_the_store_works_without_libuv_as_on_windows(monkeypatch):
    monkeypatch.setattr(process_group, "sys", SimpleNamespace(platform="win32"))
    with mock.patch.dict(os.environ):
        host = process_group.host_store()
        process_group.local_store(host.port).set("key", "value")
    assert host.get("key") == b"value" and not host.libuvBackend


class InterruptsItsParent(planted.Net):
    def forward(self, x):
        if self.calls == 3:
            os.kill(multiprocessing.parent_process().pid, 2)
        return super().forward(x)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_ctrl_c_saves_a_child_that_terminate_would_kill_as_on_windows(train, monkeypatch):
    monkeypatch.setattr(spawn, "_TERMINATE_KILLS", True)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "terminate", multiprocessing.process.BaseProcess.kill)
    settings = (
        "model._target_=tests.integration.test_hardware.InterruptsItsParent",
        "parallel=ddp",
        "parallel.devices=[cpu]",
    )
    run = train(*job(*settings, "trainer.epochs=1000", "trainer.check=false", pause=0.01), ok=False)
    assert (run.status, run.summary["status"]) == (130, "interrupted")
    assert (run.folder / f"checkpoints/step_{run.summary['steps']:08d}.pt").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="runs bash")
def test_the_run_script_installs_the_torch_that_is_asked_for_over_another(tmp_path):
    for name in "run", "pyproject.toml":
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    (python := tmp_path / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\necho "$@"\n')
    python.chmod(0o755)

    def output(wanted):
        command, environment = ["bash", tmp_path / "run", "train"], os.environ | {"TORCH": wanted}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    assert "torch==" not in output("") and "install -q torch==2.13.0+cu126" in output("torch==2.13.0+cu126")
