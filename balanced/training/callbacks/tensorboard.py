"""A run's TensorBoard log: scalars, a chart layout, a picture of the memory, a row of HParams, and texts."""

import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG
from torch.utils.tensorboard import SummaryWriter

from balanced.report.events import event_files, rewind
from balanced.training.callbacks import hparams
from balanced.training.callbacks.base import Callback, Run
from balanced.training.callbacks.console import describe_split
from balanced.training.callbacks.hparams import LARGEST_PEAK, RUN_SPEED
from balanced.training.callbacks.memory_picture import memory_picture
from balanced.training.trainer import Trainer
from balanced.utils.errors import RunError
from balanced.utils.run_folder import CONFIG, read_summary

_PEAK, _PICTURE = "memory/peak_mib/", "memory/by_device"
_SETTINGS_AND_STATUS = {*hparams.TAGS, "config/text_summary", "problem/text_summary"}
_WRITTEN_ONCE = {*_SETTINGS_AND_STATUS, CONFIG_SUMMARY_TAG, "split/text_summary"}
_PICTURE_EVERY_S = 30.0  # between evaluations, where drawing takes time from the steps
_PROBLEM_WIDTH = 60  # of the HParams cell; the Text tab has all of it


def _charts(separate_gpus: bool) -> dict[str, Any]:
    """Patterns in place of device numbers give all runs the same charts, which TensorBoard then shows once."""
    memory = {
        "Largest peak of each run (MiB)": f"{LARGEST_PEAK}$",
        "Peak of each device (MiB)": f"{_PEAK}device",
        "Imbalance (largest peak over mean)": "memory/imbalance$",
    }
    if separate_gpus:
        memory["Reserved on each device (MiB)"] = "memory/reserved_mib/device"
        memory["Used on each device, as in nvidia-smi (MiB)"] = "memory/used_mib/device"
    # To TensorBoard one overfull device among many is an outlier, and a log cannot set a chart's scale.
    memory = {f'{title}. Untick "Ignore outliers" or the highest may be cut off': tag for title, tag in memory.items()}
    training = {"Loss": "(train|val)/loss$", "Accuracy": "(train|val)/accuracy$", "Samples per second": "speed/samples"}
    return {
        category: {title: ["Multiline", [pattern]] for title, pattern in charts.items()}
        for category, charts in {"Memory": memory, "Training": training}.items()
    }


def _add_text(writer: Any, tag: str, text: str, step: int) -> None:
    # Indented, it is a Markdown code block that nothing inside can close.
    writer.add_text(tag, textwrap.indent(text, "    "), step)


def _add_settings(
    writer: Any,
    config: Mapping[str, Any],
    facts: Mapping[str, Any],
    swept: Mapping[str, str],
    step: int,
    problem: str = "",
) -> None:
    config = {key: value for key, value in config.items() if key != "resume"}
    for summary in hparams.session_start(config, facts, swept, problem):
        writer.file_writer.add_summary(summary)
    _add_text(writer, "config", yaml.safe_dump(config, sort_keys=False, allow_unicode=True), step)


def log_problem(folder: Path, swept: Mapping[str, str]) -> None:
    """Show in HParams and as text why a run did not finish, as its summary.json has it.

    It needs only the folder, since the run may have been refused before it had a log, or its process killed.
    """
    with suppress(OSError, RunError, ValueError, yaml.YAMLError):  # a full disk must not hide the first error
        summary, config = read_summary(folder), yaml.safe_load((folder / CONFIG).read_bytes())
        if not summary:
            return
        problem = ": ".join(filter(None, (summary["status"], summary.get("error")))).encode(errors="replace").decode()
        rewind(folder, sys.maxsize, _SETTINGS_AND_STATUS)
        with TemporaryDirectory() as scratch, SummaryWriter(scratch) as writer:
            cell = textwrap.shorten(problem, _PROBLEM_WIDTH, placeholder=" …")
            _add_settings(writer, config, summary, swept, step=0, problem=cell)
            _add_text(writer, "problem", problem, step=0)  # the log is read after it, and purges later steps
            writer.file_writer.add_summary(hparams.session_end(summary["status"]))
            writer.close()
            (written,) = event_files(Path(scratch))
            # Under the usual name it would count as results, and a refused run's folder could not be used again.
            (folder / f"ended.{written.name}").write_bytes(written.read_bytes())


class TensorBoardLogger(Callback):
    """The callback that writes the run's event file. `swept` has the settings that the run's sweep varies."""

    def __init__(self, trainer: Trainer, swept: Mapping[str, str] | None = None) -> None:
        self._trainer, self._meters, self._swept = trainer, trainer.meters, swept or {}
        self._writer: Any = None
        self._present: set[tuple[int, str]] = set()
        self._speed: float | None = None  # as last logged
        self._drawn: list[int] = []
        self._drawn_at = time.monotonic()

    def on_start(self, run: Run) -> None:
        step, trainer, layout = run.step, self._trainer, self._trainer.layout
        # A resumed run may log its first step once more, to finish an evaluation. A new one may follow a refused one.
        self._present = {(step, tag) for tag in rewind(run.folder, step, _WRITTEN_ONCE)}
        # A TensorBoard that is open has read the points that were just removed: `purge_step` tells it.
        self._writer = SummaryWriter(str(run.folder), purge_step=step + 1)
        facts = trainer.facts | {"split": layout.split, "virtual": layout.virtual}
        _add_settings(self._writer, trainer.parts.config.settings(), facts, self._swept, step)
        self._writer.add_custom_scalars(_charts(layout.on_gpus and not layout.virtual))
        split = [line.lstrip() for line in describe_split(layout, trainer.facts["hardware"])]
        split += ["These devices are virtual: they share hardware."] * layout.virtual
        _add_text(self._writer, "split", "\n".join(split), step)
        self._writer.flush()

    def _add_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=t, simple_value=v) for t, v in scalars.items() if (step, t) not in self._present]
        self._writer.file_writer.add_summary(Summary(value=values), step)
        self._speed = scalars.get(RUN_SPEED, self._speed)

    def _draw(self, step: int, peaks: Sequence[int]) -> None:
        if peaks and peaks != self._drawn:
            picture = Summary.Value(tag=_PICTURE, image=memory_picture(peaks))
            self._writer.file_writer.add_summary(Summary(value=[picture]), step)
            self._drawn, self._drawn_at = list(peaks), time.monotonic()

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        if peaks := [value for tag, value in scalars.items() if tag.startswith(_PEAK)]:  # `run.log`'s steps have none
            speed = self._meters.speed()
            scalars = {**scalars, LARGEST_PEAK: max(peaks)} | ({RUN_SPEED: speed} if speed else {})
        self._add_scalars(run.step, scalars)
        if any(tag.startswith("val/") for tag in scalars) or time.monotonic() - self._drawn_at > _PICTURE_EVERY_S:
            self._draw(run.step, self._meters.peaks)
        self._writer.flush()  # a checkpoint may follow, and the curve must reach it

    def on_end(self, run: Run) -> None:
        if self._writer is None:
            return
        summary = self._trainer.summary(self._trainer.status)
        if summary["samples_per_s"] not in (None, self._speed):  # it stopped between two entries, or just resumed
            self._add_scalars(summary["steps"], {RUN_SPEED: summary["samples_per_s"]})
        self._draw(summary["steps"], summary["peak_bytes"] or [])
        self._writer.file_writer.add_summary(hparams.session_end(summary["status"]))
        self._writer.close()
        if summary["status"] == "interrupted":  # a failure is logged by whoever catches its error
            log_problem(run.folder, self._swept)
