"""From the `parallel` settings to devices and shares, with a warning for each setting that cannot hold."""

from dataclasses import dataclass

import torch

from balanced.comm.world import World
from balanced.core.devices import is_virtual, resolve_devices
from balanced.core.split import Chunker, Splitter, make_splitter
from balanced.training.config import Config
from balanced.utils.capabilities import NO_GRAPHS, STRATEGIES, Capabilities
from balanced.utils.errors import SettingError
from balanced.utils.units import parse_limits


@dataclass(frozen=True)
class Layout:
    """A run's strategy, its devices, and how batches and optimizer state are divided among them."""

    strategy: str
    devices: list[torch.device]
    splitter: Splitter
    batch_size: int
    auto: bool = False  # the split is yet to be planned
    limits: list[int] | None = None
    state_split: list[int] | None = None
    predicted: list[int] | None = None  # peak bytes, if it was planned
    virtual: bool = False
    reason: str | None = None  # why `parallel=auto` picked the strategy
    tight: bool = False  # it found that the run needs a plan to fit
    eager: bool = False  # its plan leaves no room for CUDA graphs

    @property
    def capabilities(self) -> Capabilities:
        """What the strategy can do."""
        return STRATEGIES[self.strategy]

    @property
    def split(self) -> list[int]:
        """Each device's share of a full batch."""
        return self.splitter.shares(self.batch_size)

    @property
    def on_gpus(self) -> bool:
        return all(device.type == "cuda" for device in self.devices)

    def own_devices(self, world: World) -> list[torch.device]:
        """The devices of this process."""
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
    if config.trainer.compile and STRATEGIES[strategy].shards_weights:
        raise SettingError(
            f"parallel={strategy} cannot honour trainer.compile=true, as it gathers weights between the model's "
            "blocks: set trainer.compile=false, or use parallel=balanced or parallel=ddp."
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
    if STRATEGIES[strategy].one_device:
        devices, limits = devices[:1], limits and limits[:1]
        splitter, auto = Splitter(1, accumulate=splitter.accumulate), False
    elif STRATEGIES[strategy].even_chunks:
        splitter, auto = Chunker(listed, accumulate=splitter.accumulate), False
    layout = Layout(strategy, devices, splitter, size, auto, limits, virtual=is_virtual(devices))
    return layout, _warnings(config, layout, listed)


def _warnings(config: Config, layout: Layout, listed: int) -> list[str]:
    parallel, strategy = config.parallel, layout.strategy
    ignores = {**layout.capabilities.ignores, **({} if any(d.type == "cuda" for d in layout.devices) else NO_GRAPHS)}
    asked = {  # `batchnorm` matters only to some models, so `make_setup` warns of it
        "gpu0_bsz": parallel.gpu0_bsz is not None,
        "split": parallel.split is not None,
        "devices": parallel.devices != "auto" and listed > 1,
        "graphs": parallel.graphs is True,
        "shard_optimizer": parallel.shard_optimizer is True,
        "reduction": parallel.reduction != "exact",
    }
    messages = [
        f"parallel={strategy} cannot honour parallel.{key}={getattr(parallel, key)}: {ignores[key]}."
        for key in asked
        if asked[key] and key in ignores
    ]
    if config.trainer.compile and layout.capabilities.gathers_outputs:
        messages.append(f"parallel={strategy} cannot honour trainer.compile=true: it copies the model in every step.")
    cap, devices = layout.splitter.gpu0_bsz, len(layout.devices)
    if cap is not None and devices == 1:
        messages.append(f"parallel.gpu0_bsz={cap} has no effect: a lone device takes the whole batch.")
    elif cap is not None and cap >= -(-layout.batch_size // devices):
        messages.append(
            f"parallel.gpu0_bsz={cap} gives the even split, {layout.split}. For more on device 0, use parallel.split."
        )
    return messages
