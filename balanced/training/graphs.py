"""Whether a run uses CUDA graphs, as far as that can be told before its first step, and what it reports of them."""

from typing import Any

from balanced.base_strategy import Strategy
from balanced.checks.replay import find_habit
from balanced.engine.cuda_graphs.policy import AUTO, DECLARED, Verdict
from balanced.engine.engine import Engine
from balanced.optim.update import Update
from balanced.planning.plan import NO_ROOM_FOR_GRAPHS
from balanced.training.build import Parts
from balanced.training.layout import Layout
from balanced.utils.errors import first_line
from balanced.utils.seeding import mix

_SHORTEST_RUN = 16  # steps: a test and a capture take about as long as graphs save in this many
_ROWS = 2


def _ruled_out(parts: Parts) -> str | None:
    return "as parallel.graphs=false" if parts.config.parallel.graphs is False else too_short(parts)


def too_short(parts: Parts) -> str | None:
    """Why the run would do without graphs although its passes can be replayed, if it would."""
    setting, steps = parts.config.parallel.graphs, parts.total_steps
    if setting == AUTO and not parts.graph_safe and steps is not None and steps < _SHORTEST_RUN:
        return f"as a run of {steps} steps is too short to repay them"
    return None


def _has_gpu(layout: Layout) -> bool:
    return any(device.type == "cuda" for device in layout.devices)


def wants_graphs(parts: Parts, layout: Layout) -> bool | str:
    """The `graphs` of the run's `Setup`."""
    return not _ruled_out(parts) and _has_gpu(layout) and graphs_mode(parts)


def graphs_mode(parts: Parts) -> bool | str:
    """How far a run that has graphs trusts them."""
    return parts.config.parallel.graphs is True or (DECLARED if parts.graph_safe else AUTO)


def replay_verdict(parts: Parts) -> Verdict:
    """Whether `parallel=balanced` would replay this model and task on GPUs, in a run that is not `too_short`.

    It needs no GPU, and changes nothing.
    """
    if parts.config.parallel.graphs is False:
        return Verdict(False, "as parallel.graphs=false")
    if parts.config.parallel.graphs is True:
        return Verdict(True, "as parallel.graphs=true")
    if parts.graph_safe:
        return Verdict(True, "as the model and the task declare graph_safe")
    rows = [row % len(parts.train) for row in range(_ROWS)]
    with parts.train.trial(rows, mix(parts.config.seed, "graphs")):
        batch = parts.train.batch(rows)
    try:
        habit = find_habit(parts.model, parts.task, batch, Update())
    except Exception as error:
        try:  # a model may need autocast, which is slow on many CPUs
            habit = find_habit(parts.model, parts.task, batch, Update(parts.config.trainer.precision))
        except Exception:
            habit = f"a trial pass failed ({type(error).__name__}: {first_line(error)})"
    return Verdict(habit is None, habit or "a replay does what the Python would")


def report_graphs(facts: dict[str, Any], parts: Parts, layout: Layout, strategy: Strategy) -> None:
    """Keep `graphs` and `graphs_reason` in a run's `facts` up to date."""

    def note(verdict: Verdict) -> None:
        facts.update(graphs=verdict.replays, graphs_reason=verdict.reason)

    if isinstance(strategy, Engine) and strategy.replica_set.graphs:
        note((policy := strategy.replica_set.policy).verdict)
        policy.listeners.append(note)
    elif not layout.capabilities.honours("graphs"):
        note(Verdict(False, "as they need parallel=balanced"))
    elif layout.eager:
        note(Verdict(False, NO_ROOM_FOR_GRAPHS))
    else:
        note(Verdict(False, _ruled_out(parts) or "as no device is a GPU"))
