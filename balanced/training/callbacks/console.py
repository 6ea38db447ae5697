"""What a run prints: its layout, its progress and its result."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from balanced.training.trainer import Trainer
from balanced.utils.errors import ReplicaWarning
from balanced.utils.run_folder import SOURCES
from balanced.utils.units import format_bytes

log = logging.getLogger("balanced")
_BAR_WIDTH = 30
_QUIET_S = 5.0  # between plain progress lines
_CLEARLY = 1.5  # the one-device probe leaves out loading and the optimizer, so only a wide gap counts


class _ToConsole(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        serious = record.levelno >= logging.WARNING
        stream = sys.stderr if serious else sys.stdout
        text = f"{record.levelname.capitalize()}: {record.getMessage()}" if serious else record.getMessage()
        encoding = getattr(stream, "encoding", None) or "utf-8"
        if "utf" not in encoding.lower():
            text = text.replace("█", "#").encode(encoding, "replace").decode(encoding)
        tqdm.write(text, stream)
        stream.flush()


@contextmanager
def _replica_warnings_in_the_log() -> Iterator[None]:
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if category is ReplicaWarning:
            log.warning("%s", message)
        else:
            usual(message, category, *where)

    with warnings.catch_warnings():
        warnings.simplefilter("always", ReplicaWarning)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    level, propagate = log.level, log.propagate
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.addHandler(handler)
    try:
        with _replica_warnings_in_the_log():
            yield
    finally:
        log.removeHandler(handler)
        handler.close()
        log.setLevel(level)  # assigning it would leave the logger's cache of enabled levels
        log.propagate = propagate


def console_handler() -> logging.Handler:
    return _ToConsole(logging.INFO)


def file_handler(path: Path) -> logging.Handler:
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    return handler


def memory_bars(devices: Sequence[str], peaks: Sequence[int]) -> list[str]:
    bars = ["█" * round(_BAR_WIDTH * peak / max(*peaks, 1)) for peak in peaks]
    return [
        f"  device {i:<2} {device:<7} {bar:<{_BAR_WIDTH}} {format_bytes(peak)}"
        for i, (device, bar, peak) in enumerate(zip(devices, bars, peaks, strict=True))
    ]


def _figures(scalars: Mapping[str, float]) -> str:
    shown = {tag: value for tag, value in scalars.items() if tag.startswith(("train/", "val/")) and tag != "train/lr"}
    return "  ".join(f"{tag.removeprefix('train/').replace('/', ' ')} {value:.4f}" for tag, value in shown.items())


class Console:
    def __init__(self) -> None:
        self._bar: Any = None
        self._last_line = 0.0

    def started(self, run: Trainer) -> None:
        layout, self._total, self._folder = run.layout, run.parts.total_steps, run.folder
        self._meters, self._alone = run.meters, run.facts.get("one_device_samples_per_s")
        micro = run.strategy.recovery.training.accumulate
        lines = [
            f"{layout.strategy}: batch {layout.batch_size}, split {', '.join(map(str, layout.split))}"
            + (f", in {micro} micro-batches" if micro > 1 else "")
            + f", {run.update.precision}"
            + (", CUDA graphs" if run.facts["graphs"] else "")
        ]
        for i, (device, share) in enumerate(zip(layout.devices, layout.split, strict=True)):
            name = run.facts["hardware"][i] if device.type == "cuda" else ""
            lines.append(f"  device {i:<2} {device!s:<7} share {share:<5} {name}".rstrip())
        if layout.virtual:
            lines.append(
                "These devices are virtual: they share hardware. Results and memory are as on separate devices, "
                "but speed is not: more of them are no faster than one."
            )
        lines.append(f"Folder: {run.folder}")
        if run.progress.step:
            lines.append(f"Going on after step {run.progress.step} of {self._total}.")
        log.info("\n".join(lines))
        if sys.stdout.isatty():
            self._bar = tqdm(total=self._total, initial=run.progress.step, unit="step", file=sys.stdout, leave=False)

    def stepped(self, step: int) -> None:
        if self._bar is not None:
            self._bar.update()

    def logged(self, step: int, scalars: Mapping[str, float]) -> None:
        due = self._bar is None and time.monotonic() - self._last_line > _QUIET_S
        if shown := "val/loss" in scalars or due:
            self._last_line = time.monotonic()
        log.log(logging.INFO if shown else logging.DEBUG, "step %d/%d  %s", step, self._total, _figures(scalars))
        if self._bar is not None and "train/loss" in scalars:
            self._bar.set_postfix_str(f"loss {scalars['train/loss']:.4f}", refresh=False)
        if self._alone and self._meters.steady and (speed := self._meters.speed()):
            if self._alone > _CLEARLY * speed:
                log.warning(
                    "One device would probably be faster: device 0 alone ran forward and backward at %.0f samples/s, "
                    "and this run trains at %.0f. Try parallel.devices=1, or a larger trainer.batch_size.",
                    self._alone,
                    speed,
                )
            self._alone = None

    def ended(self, summary: Mapping[str, Any]) -> None:
        if self._bar is not None:
            self._bar.close()
        if summary["status"] == "interrupted":
            log.info("Interrupted after step %d. Go on with resume=%s", summary["steps"], self._folder)
        if summary["status"] != "finished":
            return
        virtual = " (virtual devices)" if summary["virtual"] else ""
        accuracy = "" if summary["val_accuracy"] is None else f"accuracy {summary['val_accuracy']:.2%}, "
        lines = [
            f"Finished {summary['steps']} steps: validation {accuracy}loss {summary['val_loss']:.4f} "
            f"on {summary['val_samples']:,} samples",
            f"Speed: {summary['samples_per_s'] or 0:,.0f} samples/s{virtual}",
            f"Peak memory, from {SOURCES[summary['memory_source']]}{virtual}: imbalance {summary['imbalance']:.2f}",
            *memory_bars(summary["devices"], summary["peak_bytes"]),
        ]
        log.info("\n".join(lines))
        if skipped := summary.get("skipped_steps"):
            log.warning("fp16 overflowed in %d of %d steps, which were skipped.", skipped, summary["steps"])
