"""Building the data, model, task, optimizer and scheduler that a configuration names."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeGuard

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, default_collate

from balanced.core.metrics import LossFn
from balanced.replication.replicate import evaluating, is_lazy
from balanced.training.config import Config, Node
from balanced.training.loading.order import Order
from balanced.training.loading.source import Source
from balanced.utils import pytree
from balanced.utils.cache import sharing
from balanced.utils.errors import SettingError
from balanced.utils.seeding import mix, own_generators, seed_host

FROM_DATA, TOTAL_STEPS = "from_data", "total_steps"
_HALF = torch.bfloat16, torch.float16
log = logging.getLogger("balanced")


def _explained(setting: str, node: Node, build: Callable[[], Any]) -> Any:
    """One line for the console. The traceback goes to the log."""
    try:
        return build()
    except (InstantiationException, TypeError, ValueError) as error:
        log.debug("Building %s failed", setting, exc_info=True)
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
        reason = " ".join(str(cause).split("\nfull_key")[0].split()).rstrip(".")
        plain = isinstance(cause, ValueError | TypeError | ImportError | OSError)
        kind = "" if plain else f"{type(cause).__name__} "
        raise SettingError(f"{setting} ({node['_target_']}) cannot be built: {kind}{reason}.") from None


def _build(setting: str, node: Node, **extra: Any) -> Any:
    if not isinstance(node, dict) or "_target_" not in node:
        raise SettingError(f"{setting}={node!r} has no _target_: name a class or a function, as in _target_: mine.Net.")
    return _explained(setting, node, lambda: instantiate({"_convert_": "all", **node, **extra}))


def _source(config: Config, part: str) -> Source:
    node = config.data[part]
    seed_host(mix(config.seed, "dataset"))  # the same for both parts and all ranks, for a dataset that splits at random
    dataset = _build(f"data.{part}", node)
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise SettingError(f"data.{part} ({node['_target_']}) cannot be indexed: give it __len__ and __getitem__.")
    if len(dataset) == 0:
        raise SettingError(
            f"data.{part} ({node['_target_']}) is empty: it needs at least one sample. Check its settings."
        )
    collate = getattr(dataset, "collate", default_collate)
    if config.data.get("collate") is not None:
        collate = _build("data.collate", config.data["collate"])
    if kinds := sorted({type(each).__name__ for each in own_generators(dataset, collate)}):
        log.info(
            "data.%s has random generators of its own (%s). After its first read they are reseeded from `seed` for "
            "each batch, so that workers, ranks and a resumed run repeat no draw.",
            *(part, ", ".join(kinds)),
        )
    dtype = torch.float64 if config.trainer.precision == "fp64" else torch.float32
    return Source(dataset, collate, dtype, f"data.{part}")


def _fact(key: str, source: Source) -> Any:
    if hasattr(source.dataset, key):
        value = getattr(source.dataset, key)
        return len(value) if key == "classes" and isinstance(value, list | tuple) else value  # torchvision has names
    if key == "shape" and (inputs := pytree.tensors(source.batch([0]))):
        return list(inputs[0].shape[1:])
    raise SettingError(
        f"model.{key}={FROM_DATA}, but the training data ({type(source.dataset).__name__}) has no attribute "
        f"{key!r}: set model.{key} yourself, or choose a model that suits the data."
    )


@dataclass(frozen=True)
class Parts:
    """The datasets, model and task of a run, and the factories of its optimizer and scheduler."""

    config: Config
    train: Source
    val: Source
    model: nn.Module
    task: LossFn

    @property
    def order(self) -> Order:
        """The order of the training samples."""
        return Order(len(self.train), self.config.trainer.batch_size, self.config.seed, self.config.trainer.shuffle)

    @property
    def total_steps(self) -> int:
        """The run's length in optimizer steps."""
        trainer = self.config.trainer
        limits = (trainer.epochs and trainer.epochs * self.order.steps_per_epoch), trainer.max_steps
        return min(limit for limit in limits if limit)

    @property
    def graph_safe(self) -> bool:
        """Whether the model and the task declare `graph_safe`. It is not inherited, as a subclass may branch."""
        return all(
            vars(type(x)).get("graph_safe") or getattr(x, "__dict__", {}).get("graph_safe")
            for x in (self.model, self.task)
        )

    def make_optimizer(self, weights: list[nn.Parameter]) -> Optimizer:
        """The optimizer for `weights`: those of the model, or of a copy of it, in the usual order."""
        node = self.config.optimizer
        make = _build("optimizer", node, _partial_=True)
        groups = self._groups(weights) if self.config.trainer.param_groups else weights
        optimizer: Optimizer = _explained("optimizer", node, lambda: make(groups))
        for group in self.config.trainer.param_groups:
            if unknown := next((key for key in group if key != "match" and key not in optimizer.defaults), None):
                raise SettingError(
                    f"trainer.param_groups sets {unknown!r}: use one of {', '.join(optimizer.defaults)}."
                )
        return optimizer

    def _groups(self, weights: list[nn.Parameter]) -> list[Node]:
        left: dict[str, Tensor] = {name: w for (name, _), w in zip(self.model.named_parameters(), weights, strict=True)}
        groups = []
        for group in self.config.trainer.param_groups:
            patterns = group["match"] if isinstance(group["match"], list) else [group["match"]]
            names = [name for name in left if any(fnmatchcase(name, str(pattern)) for pattern in patterns)]
            if not names:
                raise SettingError(
                    f"trainer.param_groups: match={group['match']!r} fits no parameter that is still free. "
                    f"Names look like {', '.join(list(left)[:3])}."
                )
            groups.append({k: v for k, v in group.items() if k != "match"} | {"params": [left.pop(n) for n in names]})
        return [{"params": list(left.values())}, *groups] if left else groups

    def make_scheduler(self, optimizer: Optimizer) -> Any:
        """The learning rate's scheduler, or None."""
        if not self.config.scheduler:
            return None
        node = {k: self.total_steps if v == TOTAL_STEPS else v for k, v in self.config.scheduler.items()}
        make = _build("scheduler", node, _partial_=True)
        return _explained("scheduler", node, lambda: make(optimizer))


def is_stateful(task: Any) -> TypeGuard[Any]:
    """Whether a task has a state dict, which checkpoints then hold."""
    return hasattr(task, "state_dict") and hasattr(task, "load_state_dict")


def _set_training_mode(model: nn.Module) -> None:
    """`from_pretrained` returns a model in evaluation mode. A head or adapter added since changes nothing in that.

    A part in evaluation mode inside a model in training mode is the user's choice, and stays.
    """
    if not model.training:
        log.info("The model was built in evaluation mode: it is trained in training mode.")
        model.train()
        return
    for name, part in model.named_modules(prefix="model"):
        trained_block = any(True for _ in part.children()) and any(w.requires_grad for w in part.parameters())
        if trained_block and not any(module.training for module in part.modules()):
            log.info("%s is trained in evaluation mode, without dropout. If that is not meant, call its train().", name)
            return


def _asks_for_dtype(node: Any) -> bool:
    """Whether a model's settings hold a `torch.dtype`, or name one to a Hugging Face loader."""
    parts = pytree.children(node)
    loader = str(parts.get("_target_")).endswith((".from_pretrained", ".from_config"))
    dtypes = [parts[key] for key in ("dtype", "torch_dtype") if parts.get(key) not in (None, "auto")]
    return any(loader or isinstance(dtype, dict) for dtype in dtypes) or any(map(_asks_for_dtype, parts.values()))


def _upcast(model: nn.Module, node: Node) -> None:
    """Most of an optimizer's updates are too small to change a weight in half precision."""
    dtype = next((w.dtype for w in model.parameters() if w.requires_grad and w.dtype in _HALF), None)
    if dtype is None:
        return
    if _asks_for_dtype(node):
        log.info("The weights are trained in %s, as the model's dtype asks: small updates are lost to rounding.", dtype)
        return
    log.info("The model was built in %s: its weights are trained in fp32, whatever trainer.precision is.", dtype)
    for tensor in (*model.parameters(), *model.buffers()):  # frozen ones too, as layers refuse mixed dtypes
        if tensor.dtype in _HALF:
            tensor.data = tensor.data.float()


def build_parts(config: Config) -> Parts:
    """Instantiate the datasets, the task and the model, on the CPU."""
    with sharing():
        train, val = _source(config, "train"), _source(config, "val")
    task = _build("task", config.task)
    node = {key: _fact(key, train) if value == FROM_DATA else value for key, value in config.model.items()}
    seed_host(config.seed)
    model = _build("model", node)
    if not isinstance(model, nn.Module):
        raise SettingError(f"model ({node['_target_']}) gave a {type(model).__name__}: it must be an nn.Module.")
    if train.dtype == torch.float64:
        model.double()
    _upcast(model, node)
    _set_training_mode(model)
    if is_lazy(model):
        with torch.no_grad(), evaluating(list(model.modules())):
            task(model, train.batch([0, 0]))
    if not any(weight.requires_grad for weight in model.parameters()):
        raise SettingError(f"model ({node['_target_']}) has no trainable parameter: unfreeze at least one.")
    return Parts(config, train, val, model, task)
