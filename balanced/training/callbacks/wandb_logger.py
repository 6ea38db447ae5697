"""`logger=wandb`: the scalars, the settings and the status as a run of Weights & Biases."""

import json
import logging
import os
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from inspect import signature
from pathlib import Path
from typing import Any

from balanced.training.callbacks.base import Callback, Run
from balanced.training.callbacks.tracking import client_library, settings_to_send, unsent
from balanced.utils.errors import one_of
from balanced.utils.run_folder import read_summary, write_text

RUN_ID = "wandb_run_id.txt"
_SENT = ".wandb_sent.jsonl"  # an offline run cannot be asked what it holds
_DELIVERED = "delivered"  # there, after rows that W&B has written
_AXIS = "step"
_EXIT_CODES = {"finished": 0, "failed": 1, "interrupted": 255}
log = logging.getLogger("balanced")


def _note(folder: Path, entry: Any) -> None:
    with (folder / _SENT).open("a") as file:
        file.write(f"\n{json.dumps(entry)}")


def _notes(folder: Path) -> Iterator[Any]:
    with suppress(FileNotFoundError), (folder / _SENT).open() as lines:
        for line in lines:
            with suppress(ValueError):  # a killed run may have left half a line
                yield json.loads(line)


class WandbLogger(Callback):
    """The logger for Weights & Biases. It is offline unless it is told otherwise. `options` go to `wandb.init`."""

    def __init__(
        self, mode: str | None = None, project: str | None = None, name: str | None = None, **options: Any
    ) -> None:
        self._wandb = client_library("wandb", {"WANDB_ERROR_REPORTING": "false"})
        self._mode = mode or os.environ.get("WANDB_MODE") or "offline"
        one_of("logger.mode", self._mode, ("online", "offline", "disabled"))
        signature(self._wandb.init).bind(**options)  # a misspelt one is refused before training
        self._project = str(project or os.environ.get("WANDB_PROJECT") or "balanced")
        self._name, self._options = name, options
        self._sent: dict[int, dict[str, float]] = defaultdict(dict)  # before a resume, by step
        self._next_row = 0

    def on_start(self, run: Run) -> None:
        folder, online = run.folder.resolve(), self._mode == "online"
        if not (folder / RUN_ID).exists():
            write_text(folder / RUN_ID, f"{self._options.get('id') or secrets.token_hex(6)}\n")
            write_text(folder / _SENT, "")
        # W&B's own monitor of the machine may call a cloud's metadata service.
        settings = {"console": "off", "x_disable_stats": not online, "x_disable_machine_info": not online}
        usual = {"dir": folder, "resume": "allow", "reinit": "finish_previous"}
        own = {
            "id": (folder / RUN_ID).read_text().strip(),
            "name": str(self._name or folder.name),
            "settings": settings | self._options.get("settings", {}),
        }
        self._run = self._wandb.init(project=self._project, mode=self._mode, **usual | self._options | own)
        self._run.config.update(settings_to_send(folder), allow_val_change=True)
        self._run.define_metric("*", step_metric=_AXIS)
        self._catch_up(run)
        if self._mode == "offline":
            log.info("logger=wandb is offline, and sends nothing. For a live run, set logger.mode=online.")

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        if new := unsent(scalars, self._sent.get(run.step, {})):
            # W&B drops a row whose own step does not rise, so the charts have an axis of ours.
            row, values = max(run.step, self._next_row, self._run.step), new | {_AXIS: run.step}
            _note(run.folder, [row, values])
            self._run.log(values, step=row, commit=True)
            self._next_row = row + 1

    def on_end(self, run: Run) -> None:
        self._run.summary["status"] = status = read_summary(run.folder)["status"]
        self._run.finish(exit_code=_EXIT_CODES[status])
        _note(run.folder, _DELIVERED)

    def _catch_up(self, run: Run) -> None:
        """Read what was sent before a resume. A kill loses what W&B had buffered, so those rows go again."""
        unsure: list[tuple[int, dict[str, Any]]] = []
        for entry in _notes(run.folder):
            if entry == _DELIVERED:
                unsure.clear()
                continue
            row, values = entry
            unsure.append((row, values))
            self._next_row = row + 1
            if values[_AXIS] >= run.step:
                self._sent[values[_AXIS]] |= values
        first_missing = self._run.step  # offline it is 0, and the rows' own steps show which are repeats
        for row, values in unsure:
            if row >= first_missing:
                self._run.log(values, step=row, commit=True)
