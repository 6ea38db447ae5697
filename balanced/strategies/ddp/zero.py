"""Sharded optimizer state under `ddp`, through torch's ZeroRedundancyOptimizer."""

import warnings
from typing import Any

from torch.optim import Optimizer

from balanced.comm.world import World
from balanced.optim.separable import is_per_tensor
from balanced.optim.update import optimizer_like
from balanced.utils.errors import SettingError
from balanced.utils.tensors import to_cpu


def sharded(template: Optimizer, world: World) -> Optimizer:
    """`template`, with each rank stepping only its own tensors (ZeRO-1). Its state dict is the unsharded one."""
    with warnings.catch_warnings():  # the package is slow to import, and scripts its optimizers as it does
        warnings.simplefilter("ignore")
        from torch.distributed.optim import ZeroRedundancyOptimizer

    if not is_per_tensor(template):
        raise SettingError(
            f"parallel.shard_optimizer=true cannot work with {type(template).__name__}, "
            "which looks at all parameters at once: set it to false."
        )

    def make_local(groups: list[dict[str, Any]], **_: Any) -> Optimizer:
        local = optimizer_like(template, groups)
        local.state.update({p: template.state[p] for g in groups for p in g["params"] if p in template.state})
        template.state.clear()
        return local

    class Zero(ZeroRedundancyOptimizer):
        """torch's class, with a state dict that any number of ranks can load."""

        optim: Optimizer

        def state_dict(self) -> dict[str, Any]:
            """Collected on the host: torch's own consolidation passes through the GPU and would raise its peak."""
            params = [p for group in self.param_groups for p in group["params"]]
            own = {i: dict(self.optim.state[p]) for i, p in enumerate(params) if self.optim.state.get(p)}
            parts = world.collect(to_cpu(own))
            return {**Optimizer.state_dict(self), "state": dict(sorted(kv for part in parts for kv in part.items()))}

        def load_state_dict(self, state_dict: dict[str, Any]) -> None:
            Optimizer.load_state_dict(self, {**state_dict, "state": {}})
            index = {p: i for i, p in enumerate(p for group in self.param_groups for p in group["params"])}
            local = [index[p] for group in self.optim.param_groups for p in group["params"]]
            own = {i: state_dict["state"][key] for i, key in enumerate(local) if key in state_dict["state"]}
            self.optim.load_state_dict({**self.optim.state_dict(), "state": own})

    return Zero(template.param_groups, make_local, **template.defaults)  # type: ignore[arg-type]
