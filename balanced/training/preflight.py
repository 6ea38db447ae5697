"""`trainer.check`: a short look at the data, the model and the task before the first step. It only warns."""

import hashlib
import logging
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from balanced.checks.additivity import ROWS, TASK, find_fault
from balanced.checks.written_state import WrittenState, find_written_state
from balanced.comm.world import World
from balanced.core.batch import cut
from balanced.optim.update import Update
from balanced.training.build import Parts, is_stateful
from balanced.training.checkpoint.fingerprint import content
from balanced.training.language_tasks import labels_are_shifted
from balanced.training.layout import Layout
from balanced.training.loading.source import Source
from balanced.training.tasks import labels_are_inputs
from balanced.utils import pytree
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat
from balanced.utils.seeding import mix
from balanced.whole_batch.loss import WholeBatchLoss

log = logging.getLogger("balanced")
_COMPARED = 16  # samples, between ranks
_LOADS = 4  # of those, to tell a field that is random from one that differs between ranks
_MOST_ON_HOST = 20_000_000  # weights of a model that is checked on the CPU, as no GPU is to hold all of it
_TOO_LARGE = (
    "trainer.check leaves out its test of the loss: under parallel=%s no GPU holds the whole model, and the CPU would "
    "take too long. `balanced check` makes that test, on a model that fits one GPU."
)
_SAME_EVERYWHERE = (
    "Build it alike in every process: sort what comes from a set or a folder's listing, and do not shard it by rank."
)
_COLLATE_COUPLES = (
    "The collate function couples samples, and under ddp and fsdp each rank collates only its own, so training will "
    "differ from one device. Use parallel=balanced, which collates the whole batch."
)
_TASK_WRITES = (
    "The task writes %s at each call, and is called %d times in a step, on parts of the batch, so that state "
    "differs from one device's. Use parallel=balanced_gather with trainer.accumulate=1, which calls it once."
)


def _spread(source: Source, count: int, seed: int) -> list[int]:
    """Indices from all over the dataset, which may be sorted by class."""
    return [int(i) for i in np.random.default_rng(seed).choice(len(source), min(count, len(source)), replace=False)]


def _fields(value: Any, path: str, rows: int) -> Iterator[tuple[str, bytes]]:
    """The bytes of each value in a batch. The entries of a list with one per sample share their path."""
    if not (parts := pytree.children(value)):
        yield path, content(value)
    for key, part in parts.items():
        per_sample = isinstance(value, list | tuple) and len(value) == rows
        yield from _fields(part, f"{path}[i]" if per_sample else pytree.child_path(path, value, key), rows)


def _digests(source: Source, seed: int, loads: int) -> dict[str, str | None]:
    """A digest of each field of a few samples, seeded alike in every rank. None where it is random all the same."""
    indices, found = _spread(source, _COMPARED, seed), dict[str, str | None]()
    for _ in range(loads):
        heartbeat.beat(TASK)
        hashes: dict[str, Any] = {}
        with source.trial(indices, seed):
            for path, data in _fields(source.batch(indices), "batch", len(indices)):
                hashes.setdefault(path, hashlib.blake2b()).update(data)
        for path, digest in hashes.items():
            found[path] = digest.hexdigest() if found.get(path, digest.hexdigest()) == digest.hexdigest() else None
    return found


def _data_difference(parts: Parts, world: World) -> str | None:
    for name, source in ("data.train", parts.train), ("data.val", parts.val):
        lengths = world.gather(len(source))
        if rank := next((rank for rank, length in enumerate(lengths) if length != lengths[0]), 0):
            return f"{name} has {lengths[0]} samples on rank 0 and {lengths[rank]} on rank {rank}"
    for loads in 1, _LOADS:
        try:
            own = _digests(parts.train, mix(parts.config.seed, "ranks"), loads)
        except Exception:  # the run names a bad sample when it reaches it, and saves first
            log.debug("The ranks' samples could not be compared", exc_info=True)
            own = {}
        first, *_ = ranks = world.gather(own)
        steady = [path for path in first if all(each.get(path) for each in ranks)]
        differing = [(path, rank) for path in steady for rank, each in enumerate(ranks) if each[path] != first[path]]
        if not differing:
            return None
    return "the same indices of data.train give another {} on rank {} than on rank 0".format(*differing[0])


def _order_difference(parts: Parts, world: World) -> str | None:
    first, *_ = signatures = world.gather(parts.train_batches.signature())
    rank = next((rank for rank, signature in enumerate(signatures) if signature != first), None)
    return None if rank is None else f"the first batch of data.train has other samples on rank {rank} than on rank 0"


def compare_ranks(parts: Parts, world: World) -> None:
    """Warn if the ranks built different data or models. Every rank must call it."""
    if world.size == 1:
        return
    if difference := _data_difference(parts, world) or _order_difference(parts, world):
        log.warning("The ranks disagree on the data: %s. %s", difference, _SAME_EVERYWHERE)
    heartbeat.beat(None)
    tensors = *parts.model.named_parameters(), *parts.model.named_buffers()
    first, *others = world.gather([f"{name} {list(t.shape)}{' (trained)' * t.requires_grad}" for name, t in tensors])
    for rank, other in enumerate(others, 1):
        if pair := next(((a, b) for a, b in zip_longest(first, other, fillvalue="nothing") if a != b), None):
            log.warning(
                "The ranks disagree on the model: where rank 0 has %s, rank %d has %s. %s",
                *(pair[0], rank, pair[1], _SAME_EVERYWHERE),
            )
            break


def _name_state(written: WrittenState, parts: Parts, calls: int) -> None:
    """Say what will not be as on one device, or not outlast a resume. The task is called `calls` times in a step."""
    if written.task:
        level, names = logging.WARNING if written.changes_loss else logging.INFO, ", ".join(written.task[:4])
        if calls > 1:
            log.log(level, _TASK_WRITES, names, calls)
        if not is_stateful(parts.task):
            log.log(level, "Checkpoints leave out %s. Give the task a state_dict and a load_state_dict.", names)
    if written.model:
        log.info(
            "Checkpoints leave out %s. If training depends on that, make it a buffer.", ", ".join(written.model[:4])
        )


def check_task(parts: Parts, layout: Layout, update: Update) -> None:
    """Warn of labels that are not shifted, and of a loss that is no sum over samples.

    The model moves to device 0, unless the strategy is to shard it.
    """
    source, seed = parts.train, mix(parts.config.seed, "check")
    indices = _spread(source, ROWS, seed)
    size, shares = len(indices), layout.splitter.micro_batches(min(layout.batch_size, len(source)))
    try:
        heartbeat.beat(TASK)
        with source.trial(indices, seed):
            batch = source.divisible(indices, seed)
            if labels_are_inputs(parts.task, rows := cut(batch, slice(0, size), size)):
                log.warning(
                    "The labels equal the input tokens, and task=classification does not shift them: the model will "
                    "learn to copy its input. To predict the next token, use task=causal_lm, which shifts them."
                )
            elif labels_are_shifted(parts.task, rows):
                log.warning(
                    "The labels are the next tokens already, and task=causal_lm shifts them again: the model will "
                    "learn to skip a token. Give each label at its own token, as transformers expects, or use "
                    "task=classification, which does not shift."
                )
        heartbeat.beat(None)
        if not layout.capabilities.shards_weights:
            parts.model.to(layout.devices[0])
        elif layout.devices[0].type != "cpu" and sum(w.numel() for w in parts.model.parameters()) > _MOST_ON_HOST:
            log.info(_TOO_LARGE, layout.strategy)
            return
        gathered = not layout.capabilities.loss_in_replicas
        with source.trial(indices, seed):  # its collate function may run again
            fault = find_fault(parts.model, parts.task, batch, size, shares, update, gathered=gathered)
            by_rank = layout.capabilities.process_per_device and len(layout.devices) > 1
            if not fault and by_rank and source.collate is not default_collate:
                apart = source.deferred(indices, seed, {})  # as each rank collates its own samples
                fault = find_fault(parts.model, parts.task, apart, size, shares, update) and _COLLATE_COUPLES
            if fault:
                log.warning("%s `balanced check` tells more, and trainer.check=false skips this check.", fault)
            calls = len(shares) if gathered else sum(rows > 0 for micro in shares for rows in micro)
            written = find_written_state(parts.model, parts.task, batch, size, update)
            if isinstance(parts.task, WholeBatchLoss) and not any(x.startswith("task.forward") for x in written.task):
                calls = 1  # of its `loss`
            _name_state(written, parts, calls)
    except Exception as error:
        log.debug("The check before the first step failed", exc_info=True)
        reason = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
        log.info("trainer.check could not finish, and the run goes on. %s", reason.partition("\n")[0])
    finally:
        heartbeat.beat(None)
