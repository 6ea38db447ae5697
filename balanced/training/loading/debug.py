"""The settings under `debug`, which cut the data short."""

from typing import NamedTuple

from balanced.training.config import Config, suggestion
from balanced.training.loading.batches import BatchSource, IndexedBatches
from balanced.training.loading.sampled import SampledOrder, SamplerEpochs
from balanced.utils.errors import SettingError, whole_number


class Debug(NamedTuple):
    """The settings under `debug`."""

    eval_batches: int | None = None  # an evaluation ends after so many
    overfit_batches: int | None = None  # the run trains and validates on so many of its first batches


def debug_settings(config: Config) -> Debug:
    """`config.debug`, checked."""
    if not isinstance(config.debug, dict):
        raise SettingError(f"debug={config.debug!r} is not valid: use debug=fast or debug=overfit.")
    for key, value in config.debug.items():
        if key not in Debug._fields:
            hint = suggestion(f"debug.{key}", [f"debug.{name}" for name in Debug._fields])
            raise SettingError(f"debug.{key}={value!r} is not a setting. {hint}")
        if value is not None:
            whole_number(f"debug.{key}", value, 1, ", or null")
    return Debug(**config.debug)


def first_batches(batches: BatchSource, count: int, seed: int) -> IndexedBatches:
    """One epoch that holds only the first `count` of these batches. Every further one is the same."""
    source, size = batches.first(count * batches.batch_size), batches.batch_size
    indices = list(range(min(len(source), count * size)))
    if isinstance(batches, IndexedBatches):
        indices = [i for _, each in batches.order.batches(0, min(count, batches.order.steps_per_epoch)) for i in each]
    epochs = SamplerEpochs(lambda: indices, "debug.overfit_batches", source.dataset, seed)
    return IndexedBatches(source, SampledOrder(len(indices), size, seed, False, epochs))
