"""A run's one TensorBoard log: scalars, a chart layout, a row of the HParams table, and the settings as text."""

import textwrap
import time
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import yaml
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar.metadata import CONFIG_SUMMARY_TAG
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from torch.utils.tensorboard import SummaryWriter

from balanced.report.events import rewind
from balanced.report.runs import flattened, shown
from balanced.training.callbacks.base import Callback
from balanced.training.callbacks.console import describe_split
from balanced.training.trainer import Trainer

_PEAK, _LARGEST_PEAK = "memory/peak_mib/", "memory/largest_peak_mib"
_RESULTS = {
    "val/accuracy": "accuracy",
    _LARGEST_PEAK: "largest peak MiB",
    "memory/imbalance": "imbalance",
    "speed/samples_per_s": "samples/s",
    "val/loss": "loss",
}
_OPENING = 5  # the HParams table opens with this many settings, taking first those marked as differing
_WRITTEN_ONCE = {
    *(metadata.EXPERIMENT_TAG, metadata.SESSION_START_INFO_TAG, metadata.SESSION_END_INFO_TAG),
    *(CONFIG_SUMMARY_TAG, "split/text_summary", "config/text_summary"),
}
# A column has one type for all runs, and most settings may be a number in one run and null or auto in the next.
_NUMBERS = ("trainer.batch_size", "trainer.accumulate", "optimizer.lr")
_STATUSES = {"finished": api_pb2.STATUS_SUCCESS, "failed": api_pb2.STATUS_FAILURE}


def _charts(separate_gpus: bool) -> dict[str, Any]:
    """Patterns in place of device numbers give all runs the same charts, which TensorBoard then shows once."""
    memory = {"Peak of each device (MiB)": f"{_PEAK}device", "Imbalance (largest peak over mean)": "memory/imbalance$"}
    if separate_gpus:
        memory["Reserved on each device (MiB)"] = "memory/reserved_mib/device"
        memory["Used on each device, as in nvidia-smi (MiB)"] = "memory/used_mib/device"
    training = {"Loss": "(train|val)/loss$", "Accuracy": "(train|val)/accuracy$", "Samples per second": "speed/"}
    return {
        category: {title: ["Multiline", [pattern]] for title, pattern in charts.items()}
        for category, charts in {"Memory": memory, "Training": training}.items()
    }


def _hparams(run: Trainer, config: Mapping[str, Any]) -> dict[str, str | float]:
    settings = flattened(config)
    first = {
        "strategy": settings.pop("parallel.strategy"),
        "split": run.layout.split,
        "seed": settings["seed"],
        "model": str(settings.get("model._target_")).rpartition(".")[2],
        "hardware": "virtual: " * run.layout.virtual + ", ".join(dict.fromkeys(run.facts["hardware"])),
    }
    return {
        key: value if key in _NUMBERS and type(value) in (int, float) else shown(value)
        for key, value in (first | settings).items()
    }


def _experiment(hparams: Mapping[str, str | float]) -> Any:
    kinds = {True: api_pb2.DATA_TYPE_STRING, False: api_pb2.DATA_TYPE_FLOAT64}
    return api_pb2.Experiment(
        hparam_infos=[
            api_pb2.HParamInfo(name=key, type=kinds[isinstance(value, str)], differs=i < _OPENING)
            for i, (key, value) in enumerate(hparams.items())
        ],
        metric_infos=[
            api_pb2.MetricInfo(name=api_pb2.MetricName(tag=tag), display_name=title) for tag, title in _RESULTS.items()
        ],
    )


class TensorBoardLogger(Callback):
    """The callback that writes the run's event file."""

    def __init__(self) -> None:
        self._writer: Any = None
        self._present: set[tuple[int, str]] = set()

    def on_start(self, run: Trainer) -> None:
        step, resumed = run.progress.step, run.parts.config.resume is not None
        if resumed:  # it may log its first step once more, to finish an evaluation
            self._present = {(step, tag) for tag in rewind(run.folder, step, _WRITTEN_ONCE)}
        # A TensorBoard that is open has read the points that were just removed: `purge_step` tells it.
        self._writer = SummaryWriter(str(run.folder), purge_step=step + 1)
        config = {key: value for key, value in asdict(run.parts.config).items() if key != "resume"}
        hparams = _hparams(run, config)
        start = plugin_data_pb2.SessionStartInfo(start_time_secs=time.time())
        for key, value in hparams.items():
            setattr(start.hparams[key], "string_value" if isinstance(value, str) else "number_value", value)
        self._add_hparams(metadata.EXPERIMENT_TAG, experiment=_experiment(hparams))
        self._add_hparams(metadata.SESSION_START_INFO_TAG, session_start_info=start)
        self._writer.add_custom_scalars(_charts(run.layout.on_gpus and not run.layout.virtual))
        split = [line.lstrip() for line in describe_split(run.layout, run.facts["hardware"])]
        split += ["These devices are virtual: they share hardware."] * run.layout.virtual
        texts = {"split": "\n".join(split), "config": yaml.safe_dump(config, sort_keys=False, allow_unicode=True)}
        for tag, text in texts.items():
            # Indented, it is a Markdown code block that nothing inside can close.
            self._writer.add_text(tag, textwrap.indent(text, "    "), step)
        self._writer.flush()

    def _add_hparams(self, tag: str, **content: Any) -> None:
        """`add_hparams` would put these into a run of their own, and call it a success at once."""
        about = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(**content))
        self._writer.file_writer.add_summary(Summary(value=[Summary.Value(tag=tag, metadata=about)]))

    def on_log(self, step: int, scalars: Mapping[str, float]) -> None:
        if peaks := [value for tag, value in scalars.items() if tag.startswith(_PEAK)]:
            scalars = {**scalars, _LARGEST_PEAK: max(peaks)}
        values = [Summary.Value(tag=t, simple_value=v) for t, v in scalars.items() if (step, t) not in self._present]
        self._writer.file_writer.add_summary(Summary(value=values), step)
        self._writer.flush()  # a checkpoint may follow, and the curve must reach it

    def on_end(self, summary: Mapping[str, Any]) -> None:
        if self._writer is None:
            return
        status = _STATUSES.get(summary["status"], api_pb2.STATUS_UNKNOWN)  # as for a run that was killed
        end = plugin_data_pb2.SessionEndInfo(status=status, end_time_secs=time.time())
        self._add_hparams(metadata.SESSION_END_INFO_TAG, session_end_info=end)
        self._writer.close()
