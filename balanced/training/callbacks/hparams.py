"""A run's row of TensorBoard's HParams table. torch's `add_hparams` would make it another, successful run."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2

from balanced.report.runs import flattened, shown

TAGS = metadata.EXPERIMENT_TAG, metadata.SESSION_START_INFO_TAG, metadata.SESSION_END_INFO_TAG
LARGEST_PEAK, RUN_SPEED = "memory/largest_peak_mib", "speed/run_samples_per_s"
BEST = "monitor/best"  # the table shows a tag's last point, and a run with patience ends after its best
_RESULTS = {
    "val/accuracy": "accuracy",
    LARGEST_PEAK: "largest peak MiB",
    "memory/imbalance": "imbalance",
    RUN_SPEED: "samples/s",
    "val/loss": "loss",
}
_OPENING = 5  # the table opens with this many settings, taking first those marked as differing
# A column has one type for all runs, and most settings may be a number in one run and null or auto in the next.
_NUMBERS = ("trainer.batch_size", "trainer.accumulate", "optimizer.lr")
_STRATEGY = {"parallel", "parallel.strategy"}
_STATUSES = {"finished": api_pb2.STATUS_SUCCESS, "failed": api_pb2.STATUS_FAILURE}


def _summary(tag: str, **content: Any) -> Summary:
    about = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(**content))
    return Summary(value=[Summary.Value(tag=tag, metadata=about)])


def _columns(
    config: Mapping[str, Any], facts: Mapping[str, Any], swept: Mapping[str, str], problem: str
) -> dict[str, Any]:
    settings = flattened(config)
    usual = {
        "strategy": settings.pop("parallel.strategy", None),
        "split": facts.get("split"),
        # TensorBoard takes the columns from one run, which may be from another sweep or from none.
        "swept": " ".join(f"{key.rpartition('.')[2]}={typed}" for key, typed in swept.items()),
        "seed": settings.get("seed"),
        "model": str(settings.get("model._target_")).rpartition(".")[2],
        "hardware": "virtual: " * bool(facts.get("virtual")) + ", ".join(dict.fromkeys(facts.get("hardware", ()))),
    }
    # A swept group, such as `optimizer`, is no single setting: its column holds the option's name.
    varied = {key: settings.get(key, typed) for key, typed in swept.items() if key not in _STRATEGY}
    strategy = {"strategy": usual["strategy"]} if _STRATEGY & swept.keys() else {}
    leading = {"problem": problem} | strategy | varied
    return leading | {key: value for key, value in (usual | settings).items() if key not in leading}


def _results(config: Mapping[str, Any]) -> dict[str, str]:
    """The names of the columns of results, by tag. The table opens with the first five, so the monitored one leads."""
    settings = flattened(config)
    name = str(settings.get("trainer.monitor", "loss")).removeprefix("val/")
    best = {BEST: f"best {name}"} if settings.get("trainer.patience") else {}
    return best | ({} if name == "loss" else {f"val/{name}": name}) | _RESULTS


def session_start(
    config: Mapping[str, Any], facts: Mapping[str, Any], swept: Mapping[str, str], problem: str = ""
) -> list[Summary]:
    """The table's columns and this run's settings. `facts` has summary.json's keys, as far as they are known."""
    start, infos = plugin_data_pb2.SessionStartInfo(start_time_secs=time.time()), []
    for i, (key, value) in enumerate(_columns(config, facts, swept, problem).items()):
        kind = api_pb2.DATA_TYPE_FLOAT64 if key in _NUMBERS else api_pb2.DATA_TYPE_STRING
        infos.append(api_pb2.HParamInfo(name=key, type=kind, differs=i < _OPENING))
        if key not in _NUMBERS:
            start.hparams[key].string_value = shown(value)
        elif type(value) in (int, float) and abs(value) < sys.float_info.max:  # others break the whole table
            start.hparams[key].number_value = value
    results = [
        api_pb2.MetricInfo(name=api_pb2.MetricName(tag=tag), display_name=name)
        for tag, name in _results(config).items()
    ]
    return [
        _summary(metadata.EXPERIMENT_TAG, experiment=api_pb2.Experiment(hparam_infos=infos, metric_infos=results)),
        _summary(metadata.SESSION_START_INFO_TAG, session_start_info=start),
    ]


def session_end(status: str) -> Summary:
    """The run's status. One that was interrupted is Unknown, like one that was killed."""
    end = plugin_data_pb2.SessionEndInfo(
        status=_STATUSES.get(status, api_pb2.STATUS_UNKNOWN), end_time_secs=time.time()
    )
    return _summary(metadata.SESSION_END_INFO_TAG, session_end_info=end)
