"""A run's log, as TensorBoard's own reader sees it."""

import html
import json
import logging
import re
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams import api_pb2, metadata
from torch.utils.tensorboard import SummaryWriter

from balanced.cli.logs import logging_to
from tests.support import bugs

SHORT = "model=mlp", "trainer.log_every=2", "parallel.gpu0_bsz=2"
TAGS = {
    *("train/loss", "train/accuracy", "train/lr", "val/loss", "val/accuracy", "speed/samples_per_s"),
    "speed/run_samples_per_s",
    *("memory/imbalance", "memory/largest_peak_mib", *(f"memory/peak_mib/device{i}" for i in range(3))),
}
MARKUP = "```\n# <img src=x> **a** [b](c) &amp;"


def read(folder):
    """Nothing is purged, so a point that was written twice shows twice."""
    return EventAccumulator(str(folder), {"tensors": 0}, purge_orphaned_data=False).Reload()


def steps(log, tag):
    return [point.step for point in log.Scalars(tag)]


def session(log):
    content = log.PluginTagToContent("hparams")
    start = metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG])
    end = metadata.parse_session_end_info_plugin_data(content[metadata.SESSION_END_INFO_TAG])
    return {key: getattr(value, value.WhichOneof("kind")) for key, value in start.hparams.items()}, end.status


def tensor(log, tag):
    (event,) = log.Tensors(tag)
    return event.tensor_proto.string_val[0]


def test_one_run_holds_scalars_layout_hparams_and_text(train):
    result = train(*SHORT, "trainer.max_steps=5", f"+data.note='{MARKUP}'")
    log, summary = read(result.folder), result.summary
    assert [path.parent for path in result.folder.rglob("*tfevents*")] == [result.folder]
    assert set(log.Tags()["scalars"]) == TAGS
    assert all(steps(log, tag) == ([5] if tag.startswith("val/") else [2, 4, 5]) for tag in TAGS)

    charts = [c for group in Layout.FromString(tensor(log, "custom_scalars__config__")).category for c in group.chart]
    matches = [{tag for tag in TAGS for pattern in chart.multiline.tag if re.match(pattern, tag)} for chart in charts]
    assert all(matches) and {tag for tag in TAGS if "device" in tag} in matches

    hparams, status = session(log)
    assert (hparams["strategy"], hparams["split"], status) == ("balanced", "[2,31,31]", api_pb2.STATUS_SUCCESS)
    experiment = metadata.parse_experiment_plugin_data(log.PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG])
    results = {info.name.tag: log.Scalars(info.name.tag)[-1].value for info in experiment.metric_infos}
    assert results["val/accuracy"] == pytest.approx(summary["val_accuracy"])
    assert results["memory/largest_peak_mib"] == pytest.approx(max(summary["peak_bytes"]) / 2**20)
    assert results["memory/imbalance"] == pytest.approx(summary["imbalance"])
    assert results["speed/run_samples_per_s"] == pytest.approx(summary["samples_per_s"])
    assert hparams["problem"] == "" and "problem/text_summary" not in log.Tags()["tensors"]
    assert log.Images("memory/by_device")[-1].step == 5

    assert b"split 2, 31, 31" in tensor(log, "split/text_summary")
    shown = re.fullmatch(r"<pre><code>([^<]*)</code></pre>", markdown_to_safe_html(tensor(log, "config/text_summary")))
    assert yaml.safe_load(html.unescape(shown[1]))["data"]["note"] == MARKUP


def test_a_resumed_run_has_its_new_status_and_split_and_each_step_once(train):
    with bugs.trainer_raises(OSError("the disk is gone"), after_steps=7):
        folder = train(*SHORT, "trainer.max_steps=8", "trainer.checkpoint_every=3", ok=False).folder
    log = read(folder)
    hparams, status = session(log)
    assert status == api_pb2.STATUS_FAILURE and hparams["problem"].startswith("failed: ")
    assert b"the disk is gone" in tensor(log, "problem/text_summary") and hparams["split"] == "[2,31,31]"
    speed = json.loads((folder / "summary.json").read_text())["samples_per_s"]
    assert log.Scalars("speed/run_samples_per_s")[-1].value == pytest.approx(speed)
    (folder / "checkpoints/step_00000006.pt").unlink()  # the log is now ahead of the checkpoint
    with SummaryWriter(str(folder), filename_suffix=".mine") as users:
        users.add_text("mine", "kept", 1)

    train(f"resume={folder}", "parallel.gpu0_bsz=4")
    log = read(folder)
    hparams, status = session(log)
    assert (hparams["split"], status) == ("[4,30,30]", api_pb2.STATUS_SUCCESS)
    assert hparams["problem"] == "" and "problem/text_summary" not in log.Tags()["tensors"]
    assert steps(log, "train/loss") == steps(log, "memory/imbalance") == [2, 4, 6, 8]
    assert b"split 4, 30, 30" in tensor(log, "split/text_summary") and tensor(log, "mine/text_summary") == b"kept"


def test_a_run_stopped_in_its_evaluation_logs_that_step_once(train):
    with bugs.evaluation_is_interrupted():
        folder = train(*SHORT, "trainer.max_steps=2", ok=False).folder
    assert session(read(folder))[1] == api_pb2.STATUS_UNKNOWN
    assert session(read(folder))[0]["problem"].startswith("interrupted")

    train(f"resume={folder}")
    log = read(folder)
    assert session(log)[1] == api_pb2.STATUS_SUCCESS
    assert all(steps(log, tag) == [2] for tag in TAGS)


def test_a_refused_run_has_a_row_and_leaves_its_folder_free(train):
    for lr in "abc", "nan":  # neither may go into a column of numbers
        folder = train(*SHORT, f"optimizer.lr={lr}", "trainer.accumulate=0", ok=False, folder=Path("run")).folder
        hparams, status = session(log := read(folder))
        assert (hparams["strategy"], status) == ("balanced", api_pb2.STATUS_FAILURE) and "optimizer.lr" not in hparams
        assert b"trainer.accumulate=0" in tensor(log, "problem/text_summary")

    hparams, status = session(log := read(train(*SHORT, "trainer.max_steps=1", folder=folder).folder))
    assert (hparams["problem"], status) == ("", api_pb2.STATUS_SUCCESS)
    assert "problem/text_summary" not in log.Tags()["tensors"]


def test_the_logger_is_as_quiet_after_a_run_as_before(caplog):
    log = logging.getLogger("balanced")
    with logging_to(logging.NullHandler()):
        log.debug("during")
    log.debug("after")
    assert not caplog.records
