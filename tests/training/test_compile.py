"""What `trainer.compile` must get right around the compiler, with a backend that changes nothing."""

from functools import partial

import pytest
import torch
from torch import nn

from tests.support.planted import job, out_of_memory

STEPS = "trainer.compile=true", "trainer.max_steps=7", "data.train.count=600"  # the meter keeps steps 1 to 4 eager


@pytest.fixture
def compile_with(monkeypatch):
    """Takes a function that hears of each graph, by the rows of its input."""

    def use(hear):
        def backend(graph, inputs):
            hear(next(len(x) for x in inputs if not isinstance(x, nn.Parameter)))
            return graph

        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))

    torch.compiler.reset()
    monkeypatch.setattr("tests.support.planted.Net.forward", lambda self, x: self.layers(x))
    monkeypatch.setattr("tests.support.planted.Net.graph_safe", True, raising=False)  # for one compilation per shape
    with torch._dynamo.config.patch(recompile_limit=8):
        yield use


def test_every_replica_is_compiled_however_many_differ(train, compile_with):
    """Separate GPUs differ even with equal shares, and torch gives up after eight versions."""
    shares, seen = list(range(2, 12)), []
    compile_with(seen.append)
    devices = ",".join(["cpu"] * len(shares))
    train(*job(*STEPS, f"parallel.devices=[{devices}]", f"parallel.split={shares}", "trainer.batch_size=65"))
    assert sorted(seen) == shares


@pytest.mark.parametrize("strategy", ["single", "balanced"])
def test_running_out_of_memory_in_the_compiler_is_recovered_from(train, compile_with, strategy):
    settings = *STEPS, f"parallel={strategy}", "parallel.devices=[cpu]", "trainer.precision=fp64"
    plain = train(*job(*settings, "trainer.compile=false"))
    compile_with(lambda rows: rows > 8 and out_of_memory())
    run = train(*job(*settings))
    assert run.summary["accumulate"] == 2
    torch.testing.assert_close(run.weights, plain.weights, rtol=0, atol=1e-9)


@pytest.mark.parametrize(("strategy", "warned"), [("single", False), ("balanced", True)])
def test_the_run_says_when_batchnorm_cuts_the_code(train, strategy, warned):
    settings = "trainer.compile=true", "trainer.max_steps=1", f"parallel={strategy}", "parallel.devices=[cpu]"
    assert ("may gain nothing" in train(*job(*settings, norm=True)).err) == warned
