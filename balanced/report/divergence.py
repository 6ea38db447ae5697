"""Which runs diverged: their loss stopped being finite, or rose far above an untrained model's and stayed up."""

import math
import re
from collections.abc import Sequence

from balanced.report.figures import short
from balanced.report.runs import RunRecord, reason

_NOT_FINITE = re.compile(r"The (validation )?loss is not finite|The weights of .* are not finite")
_RISE = 10  # a loss this many times the first is no noise
_ABSURD = 1e20  # no task's loss starts here, so it needs no other run to compare with
_VALIDATION_ROOM = 100  # a validation loss also rises from overfitting, or from poor BatchNorm statistics


def _start(run: RunRecord) -> tuple[float, float]:
    """The first logged loss, and a ceiling well above the untrained model's. Infinite where they are unknown."""
    losses = run.curves.get("train/loss")
    if not losses or not math.isfinite(first := losses[step := min(losses)]):
        return math.inf, math.inf
    size = max(first, *(-loss for loss in losses.values()))  # a log-likelihood may pass through 0
    # The point is a mean over `step` steps, so the very first loss was at most `step` times as much.
    return first, max(_RISE, 2 * step) * size or math.inf


def _how(run: RunRecord, first: float, ceiling: float) -> str | None:
    train, val = (list(run.curves.get(f"{part}/loss", {}).values()) for part in ("train", "val"))
    if _NOT_FINITE.search(reason(run.problem or "")) or not all(map(math.isfinite, train[-1:] + val[-1:])):
        return "Its loss or its weights stopped being finite."
    val += [run.metrics["loss"]] if "loss" in run.metrics else []
    end = val[-1:] if run.status == "finished" else []  # steadier than the last few batches
    for name, losses, limit in ("training", train, ceiling), ("validation", val, _VALIDATION_ROOM * ceiling):
        if losses and max(losses) > limit and (losses[-1] > limit or min([losses[-1], *end]) > first):
            return f"Its {name} loss rose to {short(max(losses))} and did not recover."
    return None


def mark_diverged(runs: Sequence[RunRecord]) -> None:
    """Set each run's `ceiling` and `divergence`.

    A run may blow up before its first log entry, so the start is taken from all runs of its model, data and task.
    """
    peers: dict[object, list[RunRecord]] = {}
    for run in runs:
        problem = frozenset(
            (key, value)
            for key, value in run.settings.items()
            if key.partition(".")[0] in ("model", "data", "task") and not key.endswith("seed")
        )
        peers.setdefault(problem or run.folder, []).append(run)
    for same in peers.values():
        first, ceiling = (min(_ABSURD, *values) for values in zip(*map(_start, same), strict=True))
        for run in same:
            run.ceiling, run.divergence = ceiling, _how(run, first, ceiling)
