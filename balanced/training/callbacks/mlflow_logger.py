"""`logger=mlflow`: the scalars, the settings and the status as a run of MLflow."""

import logging
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from filelock import FileLock

from balanced.report.runs import flattened, shown
from balanced.training.callbacks.base import Callback, Run
from balanced.training.callbacks.tracking import client_library, settings_to_send, stored_settings, unsent
from balanced.utils.run_folder import read_summary, write_text

RUN_ID = "mlflow_run_id.txt"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # By default a server that is down holds up a run's start and its end for minutes each.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}
log = logging.getLogger("balanced")


def _key(name: str) -> str:
    """`name` in the characters that MLflow takes. It would refuse a whole batch for one other."""
    return re.sub(r"[^\w. /-]", "_", name).strip("/")


def _end(client: Any, run_id: str, folder: Path) -> None:
    summary = read_summary(folder)
    if error := summary.get("error"):
        client.set_tag(run_id, "error", error[-5000:])  # a traceback ends in its reason
    client.set_terminated(run_id, _STATUSES[summary["status"]])


def report_problem(folder: Path) -> None:
    """Give MLflow the status and the error of a run that ended badly, if it has that run.

    It needs only the folder, since the process with the logger may have been killed.
    """
    if not (folder / RUN_ID).exists():
        return
    try:
        if (settings := stored_settings(folder)["logger"]).get("_target_") == f"{__name__}.{MlflowLogger.__name__}":
            client = client_library("mlflow", _ENVIRONMENT).MlflowClient(settings.get("tracking_uri"))
            _end(client, (folder / RUN_ID).read_text().strip(), folder)
    except Exception:  # the run's own error matters more
        log.debug("MLflow could not be told how the run ended", exc_info=True)


class MlflowLogger(Callback):
    """The logger for MLflow. A thread sends the scalars, so that no step waits for the server."""

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        self._mlflow = client_library("mlflow", _ENVIRONMENT)
        self._uri, self._name, self._tags = tracking_uri, name, dict(tags or {})
        self._experiment = str(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "balanced")
        self._sent: dict[int, dict[str, float]] = defaultdict(dict)  # before a resume, by step
        self._queued: deque[Any] = deque()
        self._sender = ThreadPoolExecutor(1, "balanced-mlflow")
        self._error: Exception | None = None

    def on_start(self, run: Run) -> None:
        with FileLock(
            run.folder.parent / ".mlflow.lock"
        ):  # a sweep's jobs would each make the tables and the experiment
            self._client = self._mlflow.MlflowClient(self._uri)
            stored = self._resume(run) or self._create(run)
        self._id, entities = stored.info.run_id, self._mlflow.entities
        settings = {_key(key): shown(value) for key, value in flattened(settings_to_send(run.folder)).items()}
        known, tags = stored.data.params, {str(key): shown(value) for key, value in self._tags.items()}
        for key in known.keys() & settings.keys():  # MLflow never changes a parameter
            if settings[key] != known[key] or f"resumed.{key}" in stored.data.tags:
                tags[f"resumed.{key}"] = settings[key]
        self._client.log_batch(
            self._id,
            params=[entities.Param(key, value) for key, value in settings.items() if key not in known],
            tags=[entities.RunTag(*pair) for pair in (tags | {"folder": str(run.folder.resolve())}).items()],
        )

    def on_log(self, run: Run, scalars: Mapping[str, float]) -> None:
        new = unsent({_key(tag): value for tag, value in scalars.items()}, self._sent.get(run.step, {}))
        now = time.time_ns() // 10**6
        self._queued.extend(self._mlflow.entities.Metric(key, value, now, run.step) for key, value in new.items())
        self._sender.submit(self._send)
        self._raise_senders_error()

    def on_end(self, run: Run) -> None:
        self._sender.shutdown(cancel_futures=True)
        self._error = None
        self._send()
        _end(self._client, self._id, run.folder)
        self._raise_senders_error()

    def _create(self, run: Run) -> Any:
        found = self._client.get_experiment_by_name(self._experiment)
        experiment = found.experiment_id if found else self._client.create_experiment(self._experiment)
        created = self._client.create_run(experiment, run_name=str(self._name or run.folder.resolve().name))
        write_text(run.folder / RUN_ID, f"{created.info.run_id}\n")
        return created

    def _resume(self, run: Run) -> Any:
        """The run that the folder names, set going again. None if there is none."""
        if not (run.folder / RUN_ID).exists():
            return None
        run_id, stored = (run.folder / RUN_ID).read_text().strip(), None
        try:
            stored = self._client.get_run(run_id)
        except self._mlflow.MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        if stored is None or stored.info.lifecycle_stage != "active":
            log.warning("This MLflow store has no run %s, so a new one begins after step %d.", run_id, run.step)
            return None
        self._client.update_run(run_id, "RUNNING")
        if "error" in stored.data.tags:
            self._client.delete_tag(run_id, "error")
        for key in stored.data.metrics:
            for point in sorted(self._client.get_metric_history(run_id, key), key=lambda point: point.timestamp):
                if point.step >= run.step:
                    self._sent[point.step][key] = point.value
        return stored

    def _send(self) -> None:
        """Send all that is queued. After a failure it stays queued, as the server may come back."""
        if batch := [self._queued.popleft() for _ in range(len(self._queued))]:
            try:
                self._client.log_batch(self._id, metrics=batch)
            except Exception as error:
                self._error = error
                if getattr(error, "error_code", None) != "INVALID_PARAMETER_VALUE":  # which no retry mends
                    self._queued.extendleft(reversed(batch))

    def _raise_senders_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error
