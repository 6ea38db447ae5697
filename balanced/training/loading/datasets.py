"""From the settings under `data` to sources of batches."""

import logging

import torch
from torch.utils.data import IterableDataset, default_collate

from balanced.training.config import Config
from balanced.training.instantiate import build
from balanced.training.loading.batches import BatchSource
from balanced.training.loading.order import Order
from balanced.training.loading.source import Source
from balanced.utils.errors import SettingError
from balanced.utils.seeding import mix, own_generators, seed_host

log = logging.getLogger("balanced")


def batch_source(config: Config, part: str) -> BatchSource:
    """The batches of `data.train` for the whole run, or those of `data.val` or `data.test` for one pass in order."""
    source, trainer, training = _source(config, part), config.trainer, part == "train"
    order = Order(len(source), trainer.batch_size, config.seed, training and trainer.shuffle)
    return BatchSource(source, order, trainer.epochs, trainer.max_steps) if training else BatchSource(source, order)


def _source(config: Config, part: str) -> Source:
    node = config.data[part]
    seed_host(mix(config.seed, "dataset"))  # the same for both parts and all ranks, for a dataset that splits at random
    dataset = build(f"data.{part}", node)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise SettingError(f"data.{part} ({node['_target_']}) cannot be indexed: give it __len__ and __getitem__.")
    if len(dataset) == 0:
        raise SettingError(
            f"data.{part} ({node['_target_']}) is empty: it needs at least one sample. Check its settings."
        )
    collate = getattr(dataset, "collate", default_collate)
    if config.data.get("collate") is not None:
        collate = build("data.collate", config.data["collate"])
    if kinds := sorted({type(each).__name__ for each in own_generators(dataset, collate)}):
        log.info(
            "data.%s has random generators of its own (%s). After its first read they are reseeded from `seed` for "
            "each batch, so that workers, ranks and a resumed run repeat no draw.",
            *(part, ", ".join(kinds)),
        )
    dtype = torch.float64 if config.trainer.precision == "fp64" else torch.float32
    return Source(dataset, collate, dtype, f"data.{part}")
