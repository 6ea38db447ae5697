"""From the `parallel` settings to devices and shares, with a warning for each setting that cannot hold."""

from dataclasses import dataclass

import torch

from balanced.comm.world import World
from balanced.core.devices import is_virtual, resolve_devices
from balanced.core.split import Chunker, Splitter, make_splitter
from balanced.training.config import Config
from balanced.utils.errors import SettingError
from balanced.utils.units import parse_limits

LOSS_IN_REPLICAS = "balanced", "ddp"
COMPILING = "single", "balanced", "ddp"


@dataclass(frozen=True)
class Layout:
    strategy: str
    devices: list[torch.device]
    splitter: Splitter
    batch_size: int
    auto: bool = False  # the split is yet to be planned
    limits: list[int] | None = None
    state_split: list[int] | None = None
    predicted: list[int] | None = None
    virtual: bool = False

    @property
    def split(self) -> list[int]:
        return self.splitter.shares(self.batch_size)

    @property
    def on_gpus(self) -> bool:
        return all(device.type == "cuda" for device in self.devices)

    def own_devices(self, world: World) -> list[torch.device]:
        return self.devices if world.size == 1 else [self.devices[world.rank]]


def make_layout(config: Config, devices: list[torch.device] | None = None) -> tuple[Layout, list[str]]:
    """The layout, and the warnings that go with it. `devices` overrides the setting, for torchrun."""
    parallel, size, strategy = config.parallel, config.trainer.batch_size, config.parallel.strategy
    if devices is None:
        devices = resolve_devices(parallel.devices, "parallel.devices")
    if config.trainer.accumulate > size:
        raise SettingError(
            f"trainer.accumulate={config.trainer.accumulate} is more than trainer.batch_size={size}, which counts the "
            f"samples of all micro-batches together: use at most {size}, or raise trainer.batch_size."
        )
    auto = parallel.gpu0_bsz == "auto"
    if auto and parallel.split is not None:
        raise SettingError(f"parallel.gpu0_bsz=auto and parallel.split={parallel.split} both set the shares: give one.")
    cap = None if auto else parallel.gpu0_bsz
    splitter = make_splitter(len(devices), cap, parallel.split, config.trainer.accumulate, "parallel.")
    if splitter.split is not None and sum(splitter.split) != size:
        raise SettingError(
            f"parallel.split={parallel.split} sums to {sum(splitter.split)}, but trainer.batch_size={size}: "
            f"change the shares, or set trainer.batch_size={sum(splitter.split)}."
        )
    limits = parse_limits("parallel.memory_limit", parallel.memory_limit, len(devices))
    listed = len(devices)
    if strategy == "single":
        devices, limits = devices[:1], limits and limits[:1]
        splitter, auto = Splitter(1, accumulate=splitter.accumulate), False
    elif strategy == "dp":
        splitter, auto = Chunker(listed, accumulate=splitter.accumulate), False
    layout = Layout(strategy, devices, splitter, size, auto, limits, virtual=is_virtual(devices))
    return layout, _warnings(config, layout, listed)


def _warnings(config: Config, layout: Layout, listed: int) -> list[str]:
    parallel, strategy = config.parallel, layout.strategy
    ignored: dict[str, str] = {}
    if strategy in ("single", "dp"):
        why = "it uses one device" if strategy == "single" else "it always cuts even chunks"
        ignored |= {key: why for key in ("gpu0_bsz", "split") if getattr(parallel, key) is not None}
    if strategy == "single" and parallel.devices != "auto" and listed > 1:
        ignored["devices"] = "it uses only the first"
    if parallel.graphs is True and (strategy != "balanced" or all(d.type != "cuda" for d in layout.devices)):
        ignored["graphs"] = "graphs need parallel=balanced on a GPU"
    if parallel.shard_optimizer is True and strategy not in ("balanced", "ddp"):
        ignored["shard_optimizer"] = "its optimizer is on device 0"
    if parallel.reduction != "exact" and strategy not in LOSS_IN_REPLICAS:
        ignored["reduction"] = "it takes the loss of the whole batch on device 0"
    messages = [
        f"parallel={strategy} cannot honour parallel.{key}={getattr(parallel, key)}: {why}."
        for key, why in ignored.items()
    ]
    if config.trainer.compile and strategy not in COMPILING:
        messages.append(f"parallel={strategy} cannot honour trainer.compile=true: it copies the model in every step.")
    cap, devices = layout.splitter.gpu0_bsz, len(layout.devices)
    if cap is not None and devices == 1:
        messages.append(f"parallel.gpu0_bsz={cap} has no effect: a lone device takes the whole batch.")
    elif cap is not None and cap >= -(-layout.batch_size // devices):
        messages.append(
            f"parallel.gpu0_bsz={cap} gives the even split, {layout.split}. For more on device 0, use parallel.split."
        )
    return messages
