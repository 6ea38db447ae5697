"""The report that ends a sweep.

Hydra skips `on_multirun_end` when a job has failed, and a launcher may run the jobs in other processes.
So a callback only notes the folders as the sweep starts, and the report is made from what they hold afterwards.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from balanced.cli.search import conclude, direction
from balanced.cli.swept import announce_swept, as_typed
from balanced.report.runs import find_runs, read_runs
from balanced.report.terminal import say
from balanced.utils.errors import RunError, SettingError

_folders: list[Path] = []  # the sweep's, then those of the runs that it resumes
_on_start: list[Callable[[DictConfig], None]] = []


class SweepStart(Callback):
    """The Hydra callback that notes a sweep's folders and swept keys as it starts."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        _folders.append(Path(config.hydra.sweep.dir).absolute())
        for override in OverridesParser.create().parse_overrides(as_typed(config.hydra.overrides.task)):
            if override.key_or_group == "resume":
                values = override.sweep_iterator() if override.is_sweep_override() else [override.value()]
                _folders.extend(Path(str(getattr(v, "text", v))).expanduser() for v in values if v is not None)
        announce_swept(config)
        for call in _on_start:
            call(config)


def _set_callbacks(**callbacks: Any) -> None:
    """In Hydra's own defaults, where no `--config-name` can lose them."""
    ConfigStore.instance().store(group="hydra", name="config", node=HydraConf(callbacks=callbacks), provider="hydra")


def _report(folders: list[Path], failed: bool) -> None:
    if not (found := [run for folder in folders for run in find_runs(folder)]):
        return  # no job started, and the error says why
    from balanced.report.publish import REPORT, publish  # a single run need not wait for matplotlib

    runs = read_runs(found)
    print()
    try:
        publish(runs, folders[0] / REPORT, folders[0].name)
    except SettingError as error:
        if not failed:
            raise
        say(f"Error: {error}", sys.stderr)
    if names := [run.name for run in runs if run.status == "failed"]:
        say(f"{len(names)} of {len(runs)} jobs failed: {', '.join(names)}", sys.stderr)
    elif failed and all(run.status == "finished" for run in runs):
        say("The sweep did not finish. The table shows what its folders hold, which may be older runs.", sys.stderr)


@contextmanager
def reporting_sweeps(on_start: Callable[[DictConfig], None]) -> Iterator[None]:
    """If Hydra runs a sweep inside this block, tell `on_start`, and report on the sweep however it ends."""
    directions: list[str | None] = []
    _on_start[:] = [on_start, lambda config: directions.append(direction(config.hydra))]
    _set_callbacks(balanced_report={"_target_": f"{__name__}.{SweepStart.__name__}"})
    failed = True
    try:
        yield
        failed = False
    except (RunError, SettingError):
        raise
    except (ValueError, RuntimeError):  # Optuna's, when it is asked for the best of no trials, or a grid's last fails
        if any(directions) and (runs := read_runs(find_runs(_folders[0]))) and all(r.status == "failed" for r in runs):
            raise RunError("Every trial failed, so there is no best one. Mend the errors above.") from None
        raise
    finally:
        _set_callbacks()
        _on_start.clear()
        folders, _folders[:] = list(_folders), []
        _report(folders, failed)
    if any(directions):
        conclude(folders[0])
