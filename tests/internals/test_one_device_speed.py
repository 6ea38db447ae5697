"""Timing device 0 alone, which a run does only beside a GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from balanced.training import planning, setup
from tests.support import planted, spies
from tests.support.planted import job
from tests.support.processes import DEADLINE_S
from tests.support.scenarios import assert_same_state

SHORT = "trainer.precision=fp64", "trainer.max_steps=3"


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

    def make_setup(parts, layout, world, real=setup.make_setup):
        made = real(parts, layout, world)
        speed = planning.one_device_speed(parts, layout) if world.rank == 0 else None
        assert world.gather(speed)[0] > 0
        return made

    setup.make_setup = make_setup
    return Collective(nn.BatchNorm1d)  # torch's refuses the CPU


@pytest.mark.parametrize(
    ("model", "listed"),
    [
        ("timed_on_rank_0", "cpu,cpu"),
        ("Collective", "cpu,cpu"),
        pytest.param("Collective", "cuda:0,cpu", marks=pytest.mark.gpu),
    ],
)
def test_profiling_on_one_rank_runs_no_collective_with_the_others(train, model, listed):
    planned = ["parallel.memory_limit=1GiB"] * (listed == "cpu,cpu")
    settings = "parallel=ddp", f"parallel.devices=[{listed}]", f"parallel.timeout_s={DEADLINE_S}", *planned
    run = train(*job(f"model._target_={__name__}.{model}", *settings, *SHORT))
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
        "model._target_=tests.internals.test_one_device_speed.Limited",
        f"trainer.accumulate={accumulate}",
        "trainer.check=false",
    )
    with spies.calls_of("strategy setup") as made:
        train(*job(*settings, *SHORT))
    assert (planning.one_device_speed(*made.call_args.args[:2]) is None) == (accumulate == 1)
