"""What a checkpoint holds, and putting it back into a run whose layout may differ."""

import logging
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from balanced.optim.update import Update
from balanced.training.build import TOTAL_STEPS, Parts, is_stateful
from balanced.training.checkpoint import fingerprint, optimizers
from balanced.training.checkpoint.files import plain
from balanced.utils.errors import SettingError
from balanced.utils.tensors import to_cpu

log = logging.getLogger("balanced")
_DATASETS = {"train": "the rest of the run trains on the new data", "val": "best.pt was chosen on other data"}


@dataclass
class Progress:
    """How far a run has come, and the plan that it follows. Checkpoints hold these field names."""

    step: int = 0
    evaluated_at: int = 0
    window: dict[str, float] = field(default_factory=dict)  # sums since the last log line
    epoch: dict[str, float] = field(default_factory=dict)  # sums over the current epoch
    val: dict[str, float] = field(default_factory=dict)  # means
    val_samples: int | None = None
    best_loss: float | None = None  # the validation loss of best.pt
    # These hold only while the layout is the same.
    layout: str = ""
    split: list[int] = field(default_factory=list)
    accumulate: int = 1
    fitted: int = 0  # as in `Splitter`. Where a checkpoint lacks it, it is taken for a full batch.
    room: list[int] | None = None  # the strategy's `state_split`, under the name that checkpoints store
    predicted: list[int] | None = None
    peaks: list[int] = field(default_factory=list)
    samples_per_s: float | None = None
    # These are stored beside `progress`, whose keys earlier releases must know.
    recomputing: list[int] = field(default_factory=list)  # the devices that do, while the layout is the same
    fingerprints: dict[str, fingerprint.Fingerprint] = field(default_factory=dict)  # taken at a start or a resume


def _schedule(parts: Parts) -> dict[str, Any]:
    config, trainer = parts.config, parts.config.trainer
    follows_monitor = not trainer.by_least_loss and str(config.scheduler.get("_target_")).endswith("ReduceLROnPlateau")
    return (
        {"optimizer": config.optimizer, "scheduler": config.scheduler, "groups": trainer.param_groups}
        | ({"total_steps": parts.total_steps} if TOTAL_STEPS in config.scheduler.values() else {})
        | ({"monitor": [trainer.monitored, trainer.mode]} if follows_monitor else {})
    )


def fingerprints(parts: Parts) -> dict[str, fingerprint.Fingerprint]:
    """Those of both datasets. Take them before the first step, as a resume does: a dataset may cache what it draws."""
    workers = parts.config.trainer.workers > 0
    return {name: fingerprint.take(getattr(parts, name).dataset, workers) for name in _DATASETS}


def capture(parts: Parts, optimizer: Optimizer, scheduler: Any, update: Update, progress: Progress) -> dict[str, Any]:
    """A checkpoint's contents. Every rank must call it, as a sharded optimizer is collected. It takes no GPU memory."""
    fields, (weights, left_out) = asdict(progress), parts.frozen.leave_out(to_cpu(parts.model.state_dict()))
    return {
        "step": progress.step,
        "model": weights,
        **({"frozen": left_out} if left_out else {}),
        "model_target": parts.config.model["_target_"],
        "optimizer": plain(to_cpu(optimizer.state_dict())),
        "inner_optimizers": plain(to_cpu(optimizers.inner_states(optimizer))),
        "task": plain(to_cpu(parts.task.state_dict())) if is_stateful(parts.task) else None,
        "scheduler": None if scheduler is None else plain(scheduler.state_dict()),
        "scaler": update.state_dict(),
        "schedule": _schedule(parts),
        "order": parts.train_batches.state_dict(progress.step),
        "data": fields.pop("fingerprints"),
        "recomputing": fields.pop("recomputing"),
        "progress": fields,
    }


def _shapes(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: list(value.shape) if isinstance(value, Tensor) else None for key, value in state.items()}


def check_model(setting: str, path: Path, state: Mapping[str, Any], parts: Parts, way_out: str) -> None:
    """Refuse a checkpoint whose weights are not of this model."""
    target, saved, now = parts.config.model["_target_"], _shapes(state["model"]), _shapes(parts.model.state_dict())
    if state["model_target"] != target:
        raise SettingError(f"{setting}: {path} is of the model {state['model_target']}, not {target}. {way_out}")
    for key in saved | now:
        if saved.get(key, "absent") != now.get(key, "absent") and key not in state.get("frozen", ()):
            raise SettingError(
                f"{setting}: {path} is of another model: {key} is {saved.get(key, 'absent')} there "
                f"and {now.get(key, 'absent')} in {target}. {way_out}"
            )
    if changed := parts.frozen.differing(state.get("frozen", {})):
        raise SettingError(
            f"{setting}: {path} holds adapters for other frozen weights than this model has: {changed} differs. "
            f"Has the base model changed since? {way_out}"
        )


def check_fits(path: Path, state: Mapping[str, Any], parts: Parts) -> None:
    """Refuse a checkpoint of another run, before anything in its folder changes."""
    way_out = "Resume with the settings in the folder's config.yaml, or start a new run."
    check_model("resume", path, state, parts, way_out)
    schedule, pairs = state["schedule"], parts.train_batches.differences(state["order"])
    pairs["optimizer"] = schedule["optimizer"]["_target_"], parts.config.optimizer.get("_target_")
    pairs["trainer.param_groups"] = tuple(
        [group["match"] for group in groups] for groups in (schedule["groups"], parts.config.trainer.param_groups)
    )  # type: ignore[assignment]
    for name, (then, today) in pairs.items():
        if then != today:
            raise SettingError(f"resume: {path} was trained with {name}={then}, and this run has {today}. {way_out}")
    _warn_of_changed_data(path, state.get("data", {}), parts)


def _warn_of_changed_data(path: Path, fingerprints: Mapping[str, fingerprint.Fingerprint], parts: Parts) -> None:
    for name, then in fingerprints.items():
        now = fingerprint.take(getattr(parts, name).dataset, parts.config.trainer.workers > 0, then["samples"])
        if how := fingerprint.difference(then, now):
            log.warning(
                "The data has changed since %s was saved: data.%s is not the same (%s), so %s. "
                "If you did not mean that, stop the run and put the old data back.",
                *(path.name, name, how, _DATASETS[name]),
            )


def restore(state: Mapping[str, Any], parts: Parts, optimizer: Optimizer, scheduler: Any, update: Update) -> None:
    """Load all of a checkpoint but the weights, which are loaded before the replicas are made."""
    update.load_state_dict(state["scaler"])
    parts.train_batches.load_state_dict(state["order"], state["step"])
    if is_stateful(parts.task) and state.get("task") is not None:
        try:
            parts.task.load_state_dict(state["task"])
        except RuntimeError as error:  # as for a buffer that takes its shape from the first batch
            log.warning("The task's saved state could not all be loaded, so the rest starts anew. %s", error)
    if same_schedule := state["schedule"] == _schedule(parts):
        if scheduler is not None:
            scheduler.load_state_dict(state["scheduler"])
    else:
        log.warning("The length or the optimizer's settings changed: the learning rate now follows the new schedule.")
        if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # about stepping without the optimizer
                for _ in range(min(state["step"], parts.total_steps or state["step"])):
                    scheduler.step()
    optimizers.load(optimizer, state["optimizer"], state.get("inner_optimizers", ()), keep_settings=not same_schedule)
