"""The layers, calls and ops that a replay would skip or get wrong, each with what to say of it."""

from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from balanced.utils import torch_internals

# Modules in C whose functions depend on their arguments alone.
_PURE = frozenset({
    "builtins", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools", "collections",
    "_collections", "re", "_sre", "_abc", "_bisect", "_heapq", "_struct", "_string", "_json", "_codecs", "_typing",
    "_thread", "_weakref", "weakref", "_contextvars", "_warnings", "_imp", "sys", "types", "numpy", "torch",
})  # fmt: skip
_LOOK_UPS = "tokenizers.token_to_id", "tokenizers.id_to_token", "tokenizers.get_vocab_size"  # as for `pad_token_id`
PRINTS, DRAWS, READS = "prints or logs", "draws random numbers on the host", "reads a tensor's value on the host"
OF_TORCH = {
    **dict.fromkeys(["torch.manual_seed", "torch.seed"], "seeds a generator"),
    f"torch.{torch_internals.ASKS_IF_CAPTURING}": "asks whether it is being captured",
    f"torch.{torch_internals.SYNCHRONIZES}": "waits for the GPU",
}
_HABITS = {
    **OF_TORCH,
    **dict.fromkeys(["builtins.print", "builtins.breakpoint"], PRINTS),
    **dict.fromkeys(["_random", "posix.urandom"], DRAWS),
    **dict.fromkeys(["torch.tolist", "torch.numpy"], READS),
    **dict.fromkeys(["_io", "io", "builtins.input"], "uses a file"),
    **dict.fromkeys(["time", "datetime"], "reads the clock"),
}
_BY_VALUE = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape


@cache
def _defining_module(kind: type, method: str) -> str:
    in_c = (base for base in kind.__mro__ if not isinstance(vars(base).get(method), FunctionType | classmethod | None))
    return next(in_c, kind).__module__


def habit_of_call(function: Any) -> str | None:
    """What is wrong with calling this function in C, if anything."""
    name = function.__name__
    owner: Any = getattr(function, "__self__", None)
    if (module := getattr(function, "__module__", None)) is None:
        kind: Any = owner if issubclass(type(owner), type) else type(owner)
        module = owner.__name__ if kind is ModuleType else _defining_module(kind, name)
    package = module.partition(".")[0]
    if habit := _HABITS.get(f"{package}.{name}") or _HABITS.get(package):
        return habit
    return (
        None
        if package in _PURE or f"{package}.{name}" in _LOOK_UPS
        else f"calls {module}.{name}, whose effects cannot be seen"
    )


@cache
def may_matter(op: Any) -> bool:
    """Whether `habit_of_op` or `written` may find anything, which they do not for most ops."""
    if not hasattr(op, "tags"):  # a higher-order op
        return False
    name, tags = op.overloadpacket.__name__, (*_BY_VALUE, torch.Tag.nondeterministic_seeded)
    special = op.namespace != "aten" or any(part in name for part in ("index", "copy", "sparse", "norm"))
    writes = name.endswith("_") or "out" in op.__name__.partition(".")[2]
    return special or writes or any(tag in op.tags for tag in tags)


def habit_of_layers(model: nn.Module) -> str | None:
    """What is wrong with one of the model's layers as such, if anything."""
    for path, layer in model.named_modules(prefix="model"):
        if isinstance(layer, nn.RNNBase) and layer.training and layer.dropout and layer.num_layers > 1:
            return f"{path} has dropout, whose state cuDNN keeps outside torch's generators"
    return None


def written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """What an op changes. BatchNorm only reads its running statistics in evaluation mode, and in backward."""
    if "batch_norm" in (name := op.overloadpacket.__name__):
        reads = "backward" in name or "no_training" in name
        if reads or torch_internals.named_arguments(op, args, kwargs).get("training") is False:
            return []
    return torch_internals.written_by(op, args, kwargs)


def habit_of_op(op: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], device: torch.device) -> str | None:
    """What keeps this ATen op from being replayed on `device`, if anything."""
    name, target = op.overloadpacket.__name__, kwargs.get("device")
    if op.namespace == "c10d":
        return "runs a collective"
    if "sparse" in name:
        return "uses a sparse tensor, whose size may depend on the data"
    on_device = any(tensor.device.type == device.type for tensor in tensors)
    if not on_device and (target is None or target.type != device.type):
        return DRAWS if torch.Tag.nondeterministic_seeded in op.tags else None
    if torch.Tag.data_dependent_output in op.tags:
        return READS
    if name in ("index", "index_put", "index_put_") and any(i is not None and i.dtype == torch.bool for i in args[1]):
        return "indexes with a mask" if name == "index" or args[2].numel() > 1 else None
    if torch.Tag.dynamic_output_shape in op.tags and name != "index" and "output_size" not in kwargs:
        return f"calls {name}, whose result's shape depends on the data"
    if (
        name in ("_to_copy", "copy_")
        and len({each.type for each in (target or device, *(t.device for t in tensors))}) > 1
    ):
        return "copies between the host and the GPU"
    return None
