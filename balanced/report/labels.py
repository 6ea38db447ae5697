"""Which settings tell runs apart."""

import re
from collections.abc import Mapping, Sequence

from balanced.report.runs import PARTS, RunRecord, defaults
from balanced.utils.capabilities import STRATEGIES

# A sweep crosses these settings with every strategy, but they change nothing in those that take no split.
_UNUSED = {name: {f"parallel.{key}" for key in c.ignores} for name, c in STRATEGIES.items() if not c.honours("split")}


def _counts(run: RunRecord, key: str) -> bool:
    unused = _UNUSED.get(run.strategy or "", ()) if run.status == "finished" else ()  # a bad value fails any run
    # A run that was refused has its interpolations unresolved, so their values are unknown.
    return bool(run.settings) and key not in unused and "${" not in run.settings.get(key, "")


def _follows(runs: Sequence[RunRecord], key: str, leader: str) -> bool:
    """Whether `key` only repeats `leader`, as `data.train.context` interpolates `data.context`."""
    return leader.rpartition(".")[2] in key.rpartition(".")[2] and all(
        run.settings[key] == run.settings.get(leader) for run in runs if key in run.settings and _counts(run, key)
    )


def differences(runs: Sequence[RunRecord]) -> list[dict[str, str]]:
    """For each run, the settings in which it differs from some other, but for the strategy and the seed."""
    keys = dict.fromkeys([*PARTS, *(key for run in runs for key in run.settings)])
    result: list[dict[str, str]] = [{} for _ in runs]
    leaders = ["seed"] if len({run.seed for run in runs if run.settings}) > 1 else []
    for key in (key for key in keys if key not in ("seed", "parallel.strategy")):
        # `model=mlp` says it all: a part's own settings are compared only among runs that have that part.
        part, dot, _ = key.partition(".")
        peers: dict[str | None, list[int]] = {}
        for i, run in enumerate(runs):
            if _counts(run, key):
                peers.setdefault(run.settings.get(part) if dot else None, []).append(i)
        differing = [i for same in peers.values() if len({runs[i].settings.get(key) for i in same}) > 1 for i in same]
        related = (leader for leader in leaders if leader == "seed" or leader.startswith(f"{part}."))
        if differing and not any(_follows(runs, key, leader) for leader in related):
            leaders.append(key)
            for i in differing:
                if key in runs[i].settings:
                    result[i][key] = runs[i].settings[key]
    return result


def without_defaults(run: RunRecord, settings: Mapping[str, str]) -> dict[str, str]:
    """The `settings` that a label shows. A number given on the command line stays, or a sweep over it has a gap."""

    def needed(key: str, value: str) -> bool:
        part = key.partition(".")[0]
        usual = defaults(part, run.settings[part]) if part in PARTS else defaults()
        return usual.get(key) != value or (key in run.overridden and bool(re.match(r"-?\d", value)))

    return {key: value for key, value in settings.items() if needed(key, value)}


def _rounded(value: str) -> str:
    """A setting's value, cut to six digits if it is a number such as a sweeper draws."""
    return f"{float(value):g}" if re.fullmatch(r"-?\d+\.\d{10,}(e[+-]?\d+)?", value) else value


def assignments(settings: Mapping[str, str]) -> list[str]:
    """Settings as a label writes them, such as `gpu0_bsz=2`."""
    return [f"{key.removeprefix('parallel.').removeprefix('trainer.')}={_rounded(v)}" for key, v in settings.items()]


def label(strategy: str | None, settings: Mapping[str, str]) -> str:
    """A row's name, such as `balanced gpu0_bsz=2`."""
    return " ".join([strategy or "unknown", *assignments(settings)])
