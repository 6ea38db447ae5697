"""Any split trains as one device would."""

from functools import partial

import pytest
import torch

from tests.support import spies
from tests.support.ranks import in_ranks
from tests.support.scenarios import (
    SCENARIOS,
    Images,
    Scenario,
    assert_matches,
    assert_same_state,
    fused_adam,
    image_batch,
    reference,
    run,
)

CPUS = [torch.device("cpu")] * 3


def every_scenario(devices, world):
    return {name: run("ddp", scenario, devices, world) for name, scenario in SCENARIOS.items()}


@pytest.mark.parametrize("name", SCENARIOS)
@pytest.mark.parametrize("strategy", ["single", "dp", "balanced_gather", "balanced"])
def test_one_process(strategy, name):
    if strategy == "dp" and SCENARIOS[name].batchnorm:
        pytest.skip("dp keeps torch's BatchNorm")
    assert_matches(run(strategy, SCENARIOS[name], CPUS), SCENARIOS[name])


def test_ddp_on_every_rank():
    for results in in_ranks(every_scenario, CPUS):
        for name, result in results.items():
            assert_matches(result, SCENARIOS[name])


FUSED = Scenario(optimizer=fused_adam, gpu0_bsz=2)


def with_the_quick_adam(strategy, devices, world=None):
    with spies.calls_of("fused Adam kernel") as kernel:
        return run(strategy, FUSED, devices, world, left_alone=True), kernel.call_count


@pytest.mark.parametrize("strategy", ["single", "ddp"])
def test_adam_without_its_python_is_exact(strategy):
    job = partial(with_the_quick_adam, strategy)
    result, launches = in_ranks(job, CPUS)[1] if strategy == "ddp" else job(CPUS)
    assert_matches(result, FUSED)
    assert launches == 2 * (len(FUSED.sizes) - 1)  # of two groups, once they have state


LOCAL = Scenario(Images, image_batch, sizes=(12,), gpu0_bsz=2)


def local_policy(devices, world):
    return run("ddp", LOCAL, devices, world, batchnorm="local")


@pytest.mark.parametrize("strategy", ["balanced_gather", "balanced", "ddp"])
def test_local_batchnorm_normalises_each_share_and_pools_running_statistics(strategy):
    state, losses = (
        in_ranks(local_policy, CPUS)[1] if strategy == "ddp" else run(strategy, LOCAL, CPUS, batchnorm="local")
    )
    model, [(x, y)] = LOCAL.build()
    inputs = []
    model.rows.register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach()))
    loss = torch.nn.functional.cross_entropy(torch.cat([model(share) for share in x.split([2, 5, 5])]), y)
    loss.backward()
    LOCAL.optimizer(model.parameters()).step()
    assert losses[0] == pytest.approx(loss.item(), rel=1e-9)
    expected = dict(model.named_parameters())
    expected |= {"rows.running_mean": torch.cat(inputs).mean(0), "rows.running_var": torch.cat(inputs).var(0)}
    assert_same_state({key: state[key] for key in expected}, expected)


def test_dp_keeps_only_device_0s_running_statistics():
    state, _ = run("dp", LOCAL, CPUS)
    model, [(x, _)] = LOCAL.build()
    model(x[:4])
    assert_same_state({key: state[key] for key, _ in model.named_buffers()}, dict(model.named_buffers()))


def test_the_comparison_notices_a_mean_of_means():
    def mean_of_means(task):
        def loss_fn(model, batch):
            loss, count, _ = task(model, batch)
            return loss / count.clamp(min=1), 1

        return loss_fn

    state, _ = run("balanced", SCENARIOS["uneven"], CPUS, wrap=mean_of_means)
    with pytest.raises(AssertionError, match="is off by"):
        assert_same_state(state, reference(SCENARIOS["uneven"])[0])
