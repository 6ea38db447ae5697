"""A run's one TensorBoard log."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from balanced.training.loop import Run

_RESULTS = ("val/accuracy", "val/loss", "memory/imbalance", "speed/samples_per_s")


def flattened(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in node.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


class Board:
    def __init__(self) -> None:
        self._writer: SummaryWriter | None = None

    def started(self, run: Run) -> None:
        # Steps that a killed run logged past its checkpoint are taken again: hide the old points.
        resumed = run.parts.config.resume is not None
        self._writer = SummaryWriter(str(run.folder), purge_step=run.progress.step + 1 if resumed else None)
        settings = flattened(asdict(run.parts.config)) | {"split": run.layout.split}
        plain = {key: v if isinstance(v, bool | int | float | str) else str(v) for key, v in settings.items()}
        # `add_hparams` would put these into a run of their own.
        for summary in hparams(plain, dict.fromkeys(_RESULTS, 0))[:2]:
            self._writer.file_writer.add_summary(summary)  # type: ignore[union-attr]

    def stepped(self, step: int) -> None:
        pass

    def logged(self, step: int, scalars: Mapping[str, float]) -> None:
        assert self._writer is not None
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step)
        self._writer.flush()  # a checkpoint may follow, and the curve must reach it

    def ended(self, summary: Mapping[str, Any]) -> None:
        if self._writer is not None:
            self._writer.close()
