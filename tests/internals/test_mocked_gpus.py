"""Several GPUs and old ones, with torch's answers about them mocked."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from balanced import BalancedStep
from balanced.cli import doctor
from balanced.core import devices
from balanced.training.tasks import Classification
from balanced.utils import torch_internals
from balanced.utils.errors import SettingError

GPUS = [torch.device("cuda", i) for i in range(3)]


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


def test_leaving_a_gpus_stream_does_not_set_the_gpu_before():
    """`cudaSetDevice` creates a context, and the GPU before is 0 in a program that never chose one."""
    calls = {"_cuda_getDevice": lambda: 0, "_cuda_getCurrentStream": lambda gpu: (0, gpu, 1)}
    calls |= {"_cuda_setStream": (streams := mock.Mock()), "_cuda_setDevice": (eager := mock.Mock())}
    with mock.patch.multiple(torch._C, create=True, **calls), mock.patch("torch.cuda._maybe_exchange_device") as lazy:
        torch_internals.switch_stream(SimpleNamespace(device_index=1, stream_id=7, device_type=1))()
    assert [call.kwargs["stream_id"] for call in streams.call_args_list] == [7, 0]
    assert lazy.call_args_list == [mock.call(0)] and not eager.called
