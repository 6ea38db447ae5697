"""A run's speed, on a scripted clock."""

from functools import partial

import pytest
import torch

from tests.support.planted import Net, job


def timed(train, monkeypatch, clock, *overrides):
    """A run in which a row takes a second, and ten while it is traced."""

    @torch.compiler.disable
    def wait(x):
        clock.now += len(x) * (10 if torch.autograd.profiler._is_profiler_enabled else 1)

    monkeypatch.setattr(Net, "forward", lambda self, x: wait(x) or self.layers(x))
    return train(*job("parallel=single", "parallel.devices=[cpu]", "trainer.log_every=1", *overrides))


@pytest.mark.parametrize(("steps", "speed"), [(3, 0.1), (14, 1)])
def test_tracing_does_not_lower_the_speed(train, monkeypatch, clock, steps, speed):
    """A run that has only traced steps reports theirs, still without the time for writing the trace."""
    export = torch.profiler.profile.export_chrome_trace

    def slow_export(self, path):
        clock.now += 1e6
        export(self, path)

    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", slow_export)
    run = timed(train, monkeypatch, clock, "trainer.profile=true", f"trainer.max_steps={steps}")
    assert run.summary["samples_per_s"] == pytest.approx(speed)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler's, at the graph break that `wait` makes
def test_compiling_is_in_neither_the_speed_nor_the_trace(train, monkeypatch, clock):
    """The memory meter runs the first steps uncompiled, so compiling comes after the warm-up."""
    traced = []

    def backend(graph, inputs):
        clock.now += 1e6
        traced.append(torch.autograd.profiler._is_profiler_enabled)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    settings = "trainer.compile=true", "trainer.profile=true", "trainer.max_steps=20"
    assert timed(train, monkeypatch, clock, *settings).summary["samples_per_s"] == pytest.approx(1)
    assert traced and not any(traced)


def test_another_ranks_compiling_does_not_lower_the_speed(train):
    run = train(
        *job("parallel=ddp", "parallel.devices=[cpu,cpu]", "model._target_=tests.support.planted.CompilesAlone")
    )
    assert 2 <= run.summary["samples_per_s"] <= 16  # the rows of the shortest and the longest step
