"""Leaving the frozen weights of a peft model out of its checkpoints: building the model loads them again."""

import zlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def _digest(weight: Tensor) -> int:
    """In fp32, so that it holds when a run is resumed in another precision."""
    return zlib.crc32(weight.detach().cpu().float().contiguous().numpy().data)


class FrozenWeights:
    """The frozen weights of a model with adapters, as it was built. Any other model is always stored whole."""

    def __init__(self, model: nn.Module) -> None:
        adapted = any(getattr(module, "peft_config", None) for module in model.modules())
        weights = model.named_parameters(remove_duplicate=False) if adapted else ()
        self.digests = {name: _digest(weight) for name, weight in weights if not weight.requires_grad}
        stored = model.state_dict() if adapted else {}  # it lacks the masks and tables that a model makes itself
        buffers = [(name, buffer) for name, buffer in model.named_buffers() if name in stored]
        self._buffers = {name: _digest(buffer) for name, buffer in buffers if ".modules_to_save." not in name}

    def leave_out(self, state: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, int]]:
        """A state dict without those that are still as they were built, and the digests of these."""
        left = {
            name: digest for name, digest in self.digests.items() if name in state and _digest(state[name]) == digest
        }
        return {name: value for name, value in state.items() if name not in left} if left else state, left

    def changed(self, state: Mapping[str, Any]) -> list[str]:
        """The frozen weights and the buffers that are no longer as they were built. An adapter does not hold them."""
        built = self.digests | self._buffers
        return [name for name, digest in built.items() if name in state and _digest(state[name]) != digest]

    def differing(self, digests: Mapping[str, int]) -> str | None:
        """A weight that a checkpoint left out, and that this model does not have as that run had it."""
        return next((name for name, digest in digests.items() if self.digests.get(name) != digest), None)
