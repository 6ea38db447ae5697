"""What each strategy can do, and which `parallel` keys it ignores. Ask this table, and never compare a name."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Capabilities:
    """How one strategy runs a step. With no flag set, it is a plain loop on one device."""

    ignores: Mapping[str, str]  # keys under `parallel`, each with the reason for the warning
    gathers_outputs: bool = False  # as DataParallel: the model is copied in every step, and the loss is on device 0
    even_chunks: bool = False  # `torch.chunk` cuts the batch
    persistent_replicas: bool = False  # in one process, with optimizer state sharded by free memory
    process_per_device: bool = False
    shards_weights: bool = False  # with their gradients and optimizer state: no device ever holds the whole model

    @property
    def loss_in_replicas(self) -> bool:
        """Whether each device takes the loss of its own share."""
        return self.persistent_replicas or self.process_per_device

    @property
    def one_device(self) -> bool:
        """Whether it uses only the first device."""
        return not (self.gathers_outputs or self.loss_in_replicas)

    def honours(self, key: str) -> bool:
        """Whether `parallel.KEY` has any effect."""
        return key not in self.ignores

    def overrides_batchnorm(self, devices: int) -> bool:
        """Whether it replaces the forward pass of BatchNorm layers, unless `parallel.batchnorm=device0`."""
        return self.honours("batchnorm") and (self.persistent_replicas or devices > 1)


NO_GRAPHS = {"graphs": "graphs need parallel=balanced on a GPU"}
_ON_DEVICE_0 = NO_GRAPHS | {
    "shard_optimizer": "its optimizer is on device 0",
    "reduction": "it takes the loss of the whole batch on device 0",
}
_SINGLE = dict.fromkeys(("gpu0_bsz", "split", "batchnorm"), "it uses one device")
_DP = dict.fromkeys(("gpu0_bsz", "split"), "it always cuts even chunks") | {
    "batchnorm": "as in torch, each share is normalised alone and only device 0's running statistics are kept"
}
STRATEGIES = {
    "single": Capabilities(_SINGLE | {"devices": "it uses only the first"} | _ON_DEVICE_0),
    "dp": Capabilities(_DP | _ON_DEVICE_0, gathers_outputs=True, even_chunks=True),
    "balanced_gather": Capabilities(_ON_DEVICE_0, gathers_outputs=True),
    "balanced": Capabilities({}, persistent_replicas=True),
    "ddp": Capabilities(NO_GRAPHS, process_per_device=True),
    "fsdp": Capabilities(NO_GRAPHS, process_per_device=True, shards_weights=True),
}
