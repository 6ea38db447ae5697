"""Recomputation (activation checkpointing) of a model's repeated blocks, on the devices that need it."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from balanced.comm.world import World
from balanced.core.devices import active_stream
from balanced.memory.block_checkpoint import checkpointed, from_library, uncached_casts
from balanced.memory.blocks import repeated_blocks
from balanced.replication.module_state import ModuleState
from balanced.replication.sync_batchnorm.layers import norm_layers
from balanced.replication.writes.audit import AuditSchedule
from balanced.utils import torch_internals
from balanced.utils.errors import SettingError

F = TypeVar("F", bound=Callable[..., Any])
_FORWARD_HOOKS = [name for name in torch_internals.HOOK_DICTS if "forward" in name and name.endswith("hooks")]
log = logging.getLogger("balanced")


def _users_hook(modules: Sequence[nn.Module]) -> Any:
    """A hook inside a block that may collect or count somewhere outside the model. The block's own run only once."""
    hooks = (hook for module in modules[1:] for name in _FORWARD_HOOKS for hook in getattr(module, name).values())
    return next((hook for hook in hooks if not from_library(hook)), None)


def _obstacle(block: nn.Module) -> str | None:
    """Why a block's writes could not be undone, if that is so."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in block.modules()):
        return "it holds TorchScript"
    own = [module for module in block.modules() if not from_library(type(module))]
    (schedule := AuditSchedule()).read_code(ModuleState(nn.Module()), *own)
    return "its code uses .data, through which it may change a weight unseen" if schedule.always else None


class _Blocks:
    """Runs the blocks of one forward pass."""

    def __init__(self, cut: bool, left_out: Callable[[nn.Module, str], None]) -> None:
        self._cut, self._left_out = cut, left_out

    def __call__(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return checkpoint(self._traced, block, forward, args, kwargs, use_reentrant=False)
        # The model may checkpoint or offload by itself, and torch.func allows neither.
        if torch_internals.saves_through_hooks() or torch_internals.in_transform():
            return forward(*args, **kwargs)
        return self._eagerly(block, forward, args, kwargs)

    def _traced(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The compiler takes a block that has no side effects. Any other it leaves to run here, eagerly."""
        if torch.compiler.is_compiling():
            return forward(*args, **kwargs)
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):  # past the caller's checkpoint
            return self._eagerly(block, forward, args, kwargs)

    def _eagerly(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        modules = list(block.modules())
        if hook := _users_hook(modules):
            self._left_out(block, f"the hook {getattr(hook, '__qualname__', type(hook).__name__)} would run twice")
            return forward(*args, **kwargs)
        return checkpointed(forward, modules, (args, kwargs), self._cut)


@contextmanager
def _installed(blocks: Iterable[nn.Module], run: _Blocks) -> Iterator[None]:
    """Take over `forward` and not the call, so that a block's own hooks, such as FSDP's, stay outside."""
    before = {block: vars(block).get("forward") for block in blocks}
    for block in before:
        vars(block)["forward"] = partial(run, block, block.forward)
    try:
        yield
    finally:
        for block, forward in before.items():
            if forward is None:
                del vars(block)["forward"]
            else:
                vars(block)["forward"] = forward


class Recomputation:
    """Which of a run's devices recompute the blocks of `module`. Under `auto`, none until memory needs it."""

    def __init__(
        self, module: nn.Module, setting: bool | str, devices: int, world: World | None = None, name: str = "recompute"
    ) -> None:
        """`name` is how the user spells the setting."""
        if setting != "auto" and not isinstance(setting, bool):
            raise SettingError(f"{name}={setting!r} is not valid: use True, False or 'auto'.")
        self._module, self._setting, self._devices, self._world = module, setting, devices, world or World()
        self._names: list[str] | None = None
        self._said: set[str] = set()
        self.devices: frozenset[int] = frozenset()  # the indices of those that recompute
        if setting is True and self.blocks:
            self.devices = frozenset(range(devices))
        elif setting is True and not repeated_blocks(module):
            self._say(
                f"{name}=true has no effect: {type(module).__name__} has no repeated blocks, which are modules of one "
                "class, each made of several layers. Group its layers so, or call torch.utils.checkpoint in it."
            )

    @property
    def blocks(self) -> list[str]:
        """The names of the blocks that it recomputes."""
        if self._names is None:
            names, obstacles = [], dict[Any, str | None]()
            for name, block in repeated_blocks(self._module).items():
                if (kinds := frozenset(map(type, block.modules()))) not in obstacles:
                    obstacles[kinds] = _obstacle(block)
                if why := obstacles[kinds]:
                    self._left_out(block, why)
                elif not getattr(block, "gradient_checkpointing", False):  # transformers' own switch
                    names.append(name)
            self._run = _Blocks(bool(norm_layers(list(self._module.modules()))), self._left_out)
            self._names = names  # last, as another replica's thread may be asking too
        return self._names

    @property
    def optional(self) -> bool:
        """Whether the planner and the recovery from out-of-memory may switch it on."""
        return self._setting == "auto" and bool(self.blocks)

    def follow_layers(self) -> None:
        """Find the blocks anew, after the module's layers have changed."""
        self._names = None
        if self.devices:  # now, as a pass that changes an attribute is not taken for a CUDA graph
            _ = self.blocks

    def resume(self, devices: Sequence[int]) -> None:
        """Under `auto`, go on recomputing on the devices that did when the run was saved."""
        if devices and self.optional:
            self.devices = frozenset(devices)
            log.info("As before, %s.", self.describe(devices))

    def everywhere(self) -> "Recomputation":
        """One that is on for all devices, for measuring."""
        fixed = copy.copy(self)
        fixed.devices = frozenset(range(self._devices))
        return fixed

    def describe(self, devices: Iterable[int]) -> str:
        """Such as `devices 0 and 2 recompute the activations of 12 blocks`."""
        *others, last = map(str, sorted(devices))
        who = f"devices {', '.join(others)} and {last} recompute" if others else f"device {last} recomputes"
        who = "every device recomputes" if 1 < self._devices == len(others) + 1 else who
        return f"{who} the activations of {len(self.blocks)} blocks"

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """Around a forward pass of the module or of a replica, which recomputes if its device is to.

        Afterwards the modules are as they were. A DataParallel in place of `model` is left to its replicas.
        """
        if not self._applies(model):
            yield
        elif torch.is_grad_enabled():
            with _installed([model.get_submodule(name) for name in self.blocks], self._run):
                yield
        else:
            with uncached_casts():  # or evaluation could hold more than training
                yield

    def around(self, function: F) -> F:
        """`function(model, ...)`, with recomputation `applied` to `model`."""
        return function if self._setting is False and not self.devices else cast(F, _Recomputing(self, function))

    def forward(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Call a DataParallel's replica, with recomputation `applied`."""
        with self.applied(model):
            return model(*args, **kwargs)

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)

    def _left_out(self, block: nn.Module, why: str) -> None:
        self._say(f"{type(block).__name__} is not recomputed, and keeps its activations: {why}.")

    def _applies(self, model: nn.Module) -> bool:
        if not (self.devices and type(model) is type(self._module)):
            return False
        if len(self.devices) == self._devices:
            return True
        if self._world.size > 1:
            return self._world.rank in self.devices
        return (stream := active_stream()) is None or stream.index in self.devices


class _Recomputing:
    """What `Recomputation.around` returns."""

    def __init__(self, recomputation: Recomputation, function: Callable[..., Any]) -> None:
        self._recomputation, self._function = recomputation, function

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self._recomputation.applied(model):
            return self._function(model, *args, **kwargs)
