"""scheduler=warmup_cosine."""

import io

import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR

from balanced.optim.schedules import warmup_cosine


def optimizer():
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in (1.0, 0.1)])


def rates(scheduler, steps):
    found = []
    for _ in range(steps):
        found.append(scheduler.get_last_lr())
        scheduler.optimizer.step()
        scheduler.step()
    return found


@pytest.mark.parametrize("warmup", [7, 0.07])
def test_each_group_rises_and_then_follows_torchs_cosine(warmup):
    rise = [[step / 7, step / 70] for step in range(1, 8)]
    expected = rise + rates(CosineAnnealingLR(optimizer(), 93), 93)
    torch.testing.assert_close(rates(warmup_cosine(optimizer(), 100, warmup), 100), expected)


def test_it_stays_at_the_final_rate():
    assert rates(warmup_cosine(optimizer(), 4, 0, final=0.5), 9)[4:] == [[0.5, 0.05]] * 5


def test_its_state_loads_with_weights_only_and_resumes_exactly():
    first, second = warmup_cosine(optimizer(), 20, 5), warmup_cosine(optimizer(), 20, 5)
    rates(first, 3)
    torch.save([first.optimizer.state_dict(), first.state_dict()], file := io.BytesIO())
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.optimizer.load_state_dict(states[0])
    second.load_state_dict(states[1])
    assert rates(second, 17) == rates(first, 17)


@pytest.mark.parametrize("setting", ["scheduler.warmup=-1", "scheduler.warmup=2.5", "scheduler.final=2"])
def test_a_bad_setting_is_named(train, setting):
    train("scheduler=warmup_cosine", "model=mlp", setting, ok=False).refused(setting)
