"""What a run prints: its layout, its progress and its result."""

import logging
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from balanced.engine.cuda_graphs.policy import Verdict
from balanced.report.figures import short
from balanced.training.callbacks.base import Callback, Run
from balanced.training.checkpoint.files import BEST
from balanced.training.config import TrainerConfig
from balanced.training.layout import Layout
from balanced.training.trainer import Trainer
from balanced.utils.run_folder import CHECKPOINTS, SOURCES
from balanced.utils.units import format_bytes

log = logging.getLogger("balanced")
_BAR_WIDTH = 30
_QUIET_S = 5.0  # between plain progress lines
_SPEED_MARGIN = 1.5  # the one-device timing leaves out loading and the optimizer, so only a wide gap counts


def describe_split(layout: Layout, names: Sequence[str]) -> list[str]:
    """A line for the strategy and the batch, and one for each device with its share and its name."""
    rows = enumerate(zip(layout.devices, layout.split, names, strict=True))
    return [
        f"{layout.strategy}: batch {layout.batch_size}, split {', '.join(map(str, layout.split))}",
        *(f"  device {i:<2} {device!s:<7} share {share:<5} {name}".rstrip() for i, (device, share, name) in rows),
    ]


def _memory_bars(devices: Sequence[str], peaks: Sequence[int]) -> list[str]:
    bars = ["█" * round(_BAR_WIDTH * peak / max(*peaks, 1)) for peak in peaks]
    return [
        f"  device {i:<2} {device:<7} {bar:<{_BAR_WIDTH}} {format_bytes(peak)}"
        for i, (device, bar, peak) in enumerate(zip(devices, bars, peaks, strict=True))
    ]


def _format_scalars(scalars: Mapping[str, float]) -> str:
    shown = {tag: value for tag, value in scalars.items() if tag.startswith(("train/", "val/")) and tag != "train/lr"}
    return "  ".join(f"{tag.removeprefix('train/').replace('/', ' ')} {short(value)}" for tag, value in shown.items())


def _of(run: Run, separator: str) -> str:
    return "" if run.total_steps is None or run.step > run.total_steps else f"{separator}{run.total_steps}"


def _result(summary: Mapping[str, Any]) -> str:
    metrics = summary["val_metrics"]
    names = [name for name in dict.fromkeys(["accuracy", summary["monitor"], "loss"]) if name in metrics]
    shown = {name: f"{metrics[name]:.2%}" if name == "accuracy" else short(metrics[name]) for name in names or metrics}
    return ", ".join(f"{name} {value}" for name, value in shown.items())


def _ending(summary: Mapping[str, Any], settings: TrainerConfig) -> list[str]:
    """Why the run ended early, and where its best weights are if they are not its last."""
    name, lines = summary["monitor"], []
    if summary["stopped_by"] == "trainer.patience":
        lines.append(f"Stopped early: trainer.patience={settings.patience} evaluations brought no gain in {name}.")
    elif summary["stopped_by"]:
        lines.append(f"Stopped early by {summary['stopped_by']}.")
    if (step := summary["monitor_best_step"]) not in (None, summary["steps"]):
        lines.append(f"Best {name}: {short(summary['monitor_best'])} at step {step}, in {CHECKPOINTS}/{BEST}")
    return lines


class Console(Callback):
    """The callback that prints the split, a progress bar or progress lines, and the result."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._bar: Any = None
        self._last_line = 0.0

    def on_start(self, run: Run) -> None:
        trainer, layout = self._trainer, self._trainer.layout
        self._meters, self._one_device_speed = trainer.meters, trainer.facts.get("one_device_samples_per_s")
        micro = trainer.strategy.recovery.training.accumulate
        names = [name * (d.type == "cuda") for d, name in zip(layout.devices, trainer.facts["hardware"], strict=True)]
        lines = describe_split(layout, names)
        lines[0] += f", in {micro} micro-batches" * (micro > 1) + f", {trainer.update.precision}"
        if trainer.facts["graphs"] or (layout.capabilities.honours("graphs") and any(names)):
            lines.append(str(Verdict(trainer.facts["graphs"], trainer.facts["graphs_reason"])))
        if layout.virtual:
            lines.append(
                "These devices are virtual: they share hardware. Results and memory are as on separate devices, "
                "but speed is not: more of them are no faster than one."
            )
        lines.append(f"Folder: {run.folder}")
        if run.step:
            lines.append(f"Going on after step {run.step}{_of(run, ' of ')}.")
        log.info("\n".join(lines))
        if sys.stdout.isatty():
            self._bar = tqdm(total=run.total_steps, initial=run.step, unit="step", file=sys.stdout, leave=False)

    def on_step(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.update()

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        if not (figures := _format_scalars(scalars)):
            return
        due = self._bar is None and time.monotonic() - self._last_line > _QUIET_S
        if shown := any(tag.startswith("val/") for tag in scalars) or due:
            self._last_line = time.monotonic()
        log.log(logging.INFO if shown else logging.DEBUG, "step %d%s  %s", run.step, _of(run, "/"), figures)
        if self._bar is not None and "train/loss" in scalars:
            self._bar.set_postfix_str(f"loss {short(scalars['train/loss'])}", refresh=False)
        if self._one_device_speed and self._meters.steady and (speed := self._meters.speed()):
            if self._one_device_speed > _SPEED_MARGIN * speed:
                log.warning(
                    "One device would probably be faster: device 0 alone ran forward and backward at %.0f samples/s, "
                    "and this run trains at %.0f. Try parallel.devices=1, or a larger trainer.batch_size.",
                    self._one_device_speed,
                    speed,
                )
            self._one_device_speed = None

    def on_end(self, run: Run) -> None:
        summary = self._trainer.summary(self._trainer.status)
        if self._bar is not None:
            self._bar.close()
        if summary["status"] == "interrupted":
            log.info("Interrupted after step %d. Go on with resume=%s", run.step, run.folder)
        if summary["status"] != "finished":
            return
        virtual = " (virtual devices)" if summary["virtual"] else ""
        lines = [
            f"Finished {run.step} steps: validation {_result(summary)} on {summary['val_samples']:,} samples",
            *_ending(summary, self._trainer.parts.config.trainer),
            f"Speed: {summary['samples_per_s'] or 0:,.0f} samples/s{virtual}",
            f"Peak memory, from {SOURCES[summary['memory_source']]}{virtual}: imbalance {summary['imbalance']:.2f}",
            *_memory_bars(summary["devices"], summary["peak_bytes"]),
        ]
        log.info("\n".join(lines))
        if skipped := summary.get("skipped_steps"):
            log.warning("fp16 overflowed in %d of %d steps, which were skipped.", skipped, summary["steps"])
