"""From the settings under `data` to sources of batches."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from balanced.training.config import Config, Node
from balanced.training.instantiate import build, explained
from balanced.training.loading.batches import BatchSource, IndexedBatches
from balanced.training.loading.debug import debug_settings, first_batches
from balanced.training.loading.order import Order
from balanced.training.loading.packed import Head
from balanced.training.loading.sampled import SampledOrder, SamplerEpochs
from balanced.training.loading.source import Source
from balanced.training.loading.stream import Stream, is_stream
from balanced.training.loading.stream_batches import StreamBatches
from balanced.utils.errors import SettingError
from balanced.utils.seeding import mix, own_generators, seed_host

_HEAD = 16  # samples of a stream, or a batch if that is more, for the checks before the first step
log = logging.getLogger("balanced")


def batch_source(config: Config, part: str) -> BatchSource:
    """The batches of `data.train` for the whole run, or those of `data.val` or `data.test` for one pass in order."""
    debug, trainer = debug_settings(config), config.trainer
    epochs, max_steps = (trainer.epochs, trainer.max_steps) if part == "train" else (1, debug.eval_batches)
    if part != "train" and debug.eval_batches:
        log.info("debug.eval_batches=%d: an evaluation ends after so many batches of data.%s.", max_steps, part)
    if part == "test" or not debug.overfit_batches:
        return _batches(config, part, epochs, max_steps)
    few = first_batches(_batches(config, "train", 1, 1), debug.overfit_batches, config.seed)
    if part == "train":
        log.info("debug.overfit_batches: the run trains and validates on the same %d samples.", few.samples)
    return replace(few, epochs=epochs, max_steps=max_steps)


def _batches(config: Config, part: str, epochs: int | None, max_steps: int | None) -> BatchSource:
    name, node, trainer = f"data.{part}", config.data[part], config.trainer
    described, training = f"{name} ({node.get('_target_')})", part == "train"
    dataset = (make := partial(_dataset, name, node, config.seed))()
    sampler = config.data_part("sampler") if training else None
    if isinstance(dataset, DataLoader) and dataset.batch_sampler is not None:
        raise SettingError(f"{described} is a DataLoader of batches: give its dataset, as the run makes the batches.")
    if is_stream(dataset):
        if sampler:
            raise SettingError(f"data.sampler needs indices, and {described} is a stream: remove data.sampler.")
        stream = Stream(make, name, trainer.batch_size, config.seed, resumable=training)
        source = _source(config, name, described, stream.head(dataset, _HEAD))
        if training and trainer.shuffle:
            log.info("data.train is a stream: it is read in its own order, and trainer.shuffle has no effect.")
        return StreamBatches(stream, source, epochs, max_steps)
    if not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise SettingError(f"{described} is no dataset: give it __len__ and __getitem__, or __iter__.")
    source = _source(config, name, described, dataset)
    order = Order(len(source), trainer.batch_size, config.seed, training and trainer.shuffle)
    if sampler:
        drawn = SamplerEpochs(partial(_sampler, sampler, dataset), sampler["_target_"], dataset, config.seed)
        order = SampledOrder(drawn.length, trainer.batch_size, config.seed, False, drawn)
    return IndexedBatches(source, order, epochs, max_steps)


def _dataset(name: str, node: Node, seed: int) -> Any:
    seed_host(mix(seed, "dataset"))  # the same for both parts and all ranks, for a dataset that splits at random
    return build(name, node)


def _sampler(node: Node, dataset: Any) -> Any:
    made = build("data.sampler", node)
    return explained("data.sampler", node, lambda: made(dataset)) if node.get("_partial_") else made


def _source(config: Config, name: str, described: str, dataset: Any) -> Source:
    if len(dataset) == 0:
        raise SettingError(f"{described} is empty: it needs at least one sample. Check its settings.")
    collate = getattr(dataset, "collate", default_collate)
    if config.data.get("collate") is not None:
        collate = build("data.collate", config.data["collate"])
    reseeded = own_generators(collate) if isinstance(dataset, Head) else own_generators(dataset, collate)
    if kinds := sorted({type(each).__name__ for each in reseeded}):
        log.info(
            "%s has random generators of its own (%s). After its first read they are reseeded from `seed` for "
            "each batch, so that workers, ranks and a resumed run repeat no draw.",
            *(name, ", ".join(kinds)),
        )
    return Source(dataset, collate, torch.float64 if config.trainer.precision == "fp64" else torch.float32, name)
