"""A stored run's best weights on held-out data: their metrics, or a prediction for each sample."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import nn

from balanced.comm.world import World
from balanced.core.split import Splitter
from balanced.strategies import BUILDERS
from balanced.training.build import Parts, build_parts, is_stateful
from balanced.training.callbacks.edits import Edits
from balanced.training.checkpoint import files as checkpoints
from balanced.training.checkpoint.state import Progress, check_model
from balanced.training.checkpoint.weights import evaluated_weights, init_from
from balanced.training.config import Config
from balanced.training.evaluation import Evaluator
from balanced.training.failures import Failures
from balanced.training.layout import Layout
from balanced.training.loading.datasets import batch_source
from balanced.training.setup import settled
from balanced.training.strategy_setup import make_setup
from balanced.training.task_wrappers import keeping_outputs
from balanced.training.whole_set import inputs_and_targets, model_output
from balanced.utils import pytree
from balanced.utils.errors import RunError, SettingError
from balanced.utils.run_folder import CHECKPOINTS, MODEL, write_whole

EVAL_FORMAT = 1
_OWN_PREDICT = "Give the task a method predict(model, batch) that returns a dict of columns, with a row per sample."
log = logging.getLogger("balanced")


class _Inference(NamedTuple):
    """One rank's model with the stored weights, ready for a pass over the data."""

    parts: Parts
    evaluator: Evaluator
    failures: Failures
    splitter: Splitter
    origin: dict[str, Any]  # which data and which weights


def _load_weights(parts: Parts, folder: Path) -> tuple[dict[str, Any], Progress]:
    """Give the model and the task what they had in the best evaluation."""
    best = checkpoints.best(folder)
    found = (folder / CHECKPOINTS / checkpoints.BEST, best) if best else checkpoints.newest(folder)
    path = found[0] if found else folder / MODEL
    if not path.exists():
        raise SettingError(f"{folder} has no weights yet: neither a checkpoint nor {MODEL}. Let it train first.")
    if not best:
        log.warning("%s has no whole %s: using %s.", folder, checkpoints.BEST, path.name)
    origin = {"weights": path.relative_to(folder).as_posix(), "step": found[1]["step"] if found else None}
    if not found:
        init_from(parts.model, str(path), parts.frozen.digests)
        return origin, Progress()
    state = found[1]
    check_model(str(folder), path, state, parts, "Leave the model's settings as the run had them.")
    parts.model.load_state_dict(evaluated_weights(state), strict="frozen" not in state)
    if is_stateful(parts.task) and state.get("task") is not None:
        parts.task.load_state_dict(state["task"])
    Edits(parts.model, parts.task).apply(state.get("callbacks", {}).get("edits", ()))
    return origin, Progress(**state["progress"])


def _no_loss(model: nn.Module, shard: Any) -> tuple[Any, ...]:
    """Samples to predict for may have no targets."""
    return None, torch.zeros((), device=next(iter(pytree.tensors(shard) or model.parameters())).device)


@contextmanager
def _prepared(config: Config, layout: Layout, world: World, folder: Path, predicting: bool) -> Iterator[_Inference]:
    parts = build_parts(replace(config, callbacks={}, metrics={} if predicting else config.metrics))
    if config.data_part("test"):
        parts = replace(parts, val_batches=batch_source(config, "test"))
    origin, progress = _load_weights(parts, folder)
    setup = make_setup(parts, layout, world)
    setup = replace(setup, splitter=settled(parts, layout, setup, progress)[0].splitter, graphs=False)
    if predicting:
        setup = replace(setup, loss_fn=keeping_outputs(_no_loss, partial(_predictions, parts.task)))
    with closing(BUILDERS[layout.strategy](setup)) as strategy:
        failures = Failures(world)
        with closing(Evaluator(parts.val_batches, strategy, failures, config.trainer.workers)) as evaluator:
            yield _Inference(parts, evaluator, failures, setup.splitter, {"data": parts.val.name, **origin})


def evaluate(config: Config, layout: Layout, world: World, folder: Path) -> dict[str, Any]:
    """The contents of eval.json. Every rank must call it."""
    with _prepared(config, layout, world, folder, predicting=False) as run:
        found = run.evaluator.run(run.parts.task, run.parts.metrics, f"of {run.origin['weights']}")
        if failure := run.failures.first():
            raise failure
    assert found is not None
    return {"format": EVAL_FORMAT, **run.origin, "samples": found.samples, "metrics": _for_json(found.metrics)}


def _for_json(value: Any) -> Any:
    """Lists for tensors, and null for what is not finite."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _for_json(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _predictions(task: Any, model: nn.Module, shard: Any) -> Mapping[str, Any]:
    """The columns of a task's `predict`. Without that method, the model's output and any target."""
    if hasattr(task, "predict"):
        columns = task.predict(model, shard)
        return columns if isinstance(columns, Mapping) else {"prediction": columns}
    if (pair := inputs_and_targets(shard)) is not None:
        return {"prediction": model_output(model, pair[0]), "target": pair[1]}
    if isinstance(shard, torch.Tensor | Mapping):
        return {"prediction": model_output(model, shard)}
    raise RunError(f"Nothing says how to call the model on this batch. {_OWN_PREDICT}")


def _rows(shards: Sequence[Mapping[str, Any]], expected: int) -> Iterator[dict[str, Any]]:
    rows = []
    for columns in map(_for_json, shards):
        lengths = {name: len(column) if isinstance(column, list) else "no" for name, column in columns.items()}
        if len(set(lengths.values())) != 1 or "no" in lengths.values():
            found = ", ".join(f"{name} has {length} rows" for name, length in lengths.items())
            raise RunError(f"The predictions have no row per sample: {found or 'there is no column'}. {_OWN_PREDICT}")
        rows += [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if len(rows) != expected:
        raise RunError(f"There are {len(rows)} predictions for {expected} samples. {_OWN_PREDICT}")
    return iter(rows)


def _in_order(ranks: Sequence[Sequence[Any]], splitter: Splitter, size: int) -> Iterator[dict[str, Any]]:
    """A rank holds its rows of all micro-batches, which the batch has one micro-batch after another."""
    if len(ranks) == 1:
        yield from _rows(ranks[0], size)
        return
    micro_batches = splitter.for_batch(size).micro_batches(size)
    own = [_rows(shards, sum(micro[rank] for micro in micro_batches)) for rank, shards in enumerate(ranks)]
    for micro in micro_batches:
        for rows, share in zip(own, micro, strict=True):
            yield from islice(rows, share)


def predict(config: Config, layout: Layout, world: World, folder: Path, out: Path) -> dict[str, Any]:
    """Write a line of JSON for each sample, all or none. Returns their origin and number. Every rank must call it."""
    written = 0

    def write(file: IO[bytes] | None) -> None:
        nonlocal written
        for sums, size in run.evaluator.passes("predicting"):
            ranks = run.evaluator.outputs(sums)
            for row in _in_order(ranks, run.splitter, size) if ranks and not run.failures.own else ():
                assert file is not None
                try:
                    line = json.dumps({"index": written, **row}, ensure_ascii=False)
                except TypeError as error:
                    raise RunError(f"A prediction cannot be written: {error}. Return numbers and texts.") from None
                file.write(line.encode(errors="backslashreplace") + b"\n")
                written += 1
        if failure := run.failures.first():
            raise failure

    with _prepared(config, layout, world, folder, predicting=True) as run:
        write_whole(out, write) if world.rank == 0 else write(None)
    return {**run.origin, "samples": written}
