"""Building the data, model, task, optimizer and scheduler that a configuration names."""

import logging
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from balanced.core.metrics import LossFn
from balanced.engine.cuda_graphs.policy import declares_graph_safe
from balanced.replication.replicate import evaluating, is_lazy
from balanced.training.callbacks.base import HOOKS
from balanced.training.checkpoint.frozen import FrozenWeights
from balanced.training.config import Config, Node
from balanced.training.instantiate import build, explained
from balanced.training.loading.batches import BatchSource
from balanced.training.loading.datasets import batch_source
from balanced.training.loading.source import Source
from balanced.training.whole_set import WholeSetMetrics
from balanced.utils import pytree
from balanced.utils.cache import sharing
from balanced.utils.errors import SettingError
from balanced.utils.seeding import seed_host

FROM_DATA, TOTAL_STEPS = "from_data", "total_steps"
_HALF = torch.bfloat16, torch.float16
log = logging.getLogger("balanced")


def _fact(key: str, source: Source) -> Any:
    if hasattr(source.dataset, key):
        value = getattr(source.dataset, key)
        return len(value) if key == "classes" and isinstance(value, list | tuple) else value  # torchvision has names
    if key == "shape" and (inputs := pytree.tensors(source.batch([0]))):
        return list(inputs[0].shape[1:])
    raise SettingError(
        f"model.{key}={FROM_DATA}, but the training data ({source.kind}) has no attribute "
        f"{key!r}: set model.{key} yourself, or choose a model that suits the data."
    )


@dataclass(frozen=True)
class Parts:
    """The datasets, model, task, metrics and callbacks of a run, and the factories of its optimizer and scheduler."""

    config: Config
    train_batches: BatchSource
    val_batches: BatchSource
    model: nn.Module
    task: LossFn
    frozen: FrozenWeights
    metrics: WholeSetMetrics
    callbacks: dict[str, Any]  # the user's, by their settings, as in `callbacks.mine`

    @property
    def train(self) -> Source:
        return self.train_batches.source

    @property
    def val(self) -> Source:
        return self.val_batches.source

    @property
    def total_steps(self) -> int | None:
        """The run's length in optimizer steps. None for a stream with no length and no `trainer.max_steps`."""
        return self.train_batches.total_steps

    @property
    def graph_safe(self) -> bool:
        """Whether the model and the task declare `graph_safe`."""
        return declares_graph_safe(self.model, self.task)

    def make_optimizer(self, weights: list[nn.Parameter]) -> Optimizer:
        """The optimizer for `weights`: those of the model, or of a copy of it, in the usual order."""
        node = self.config.optimizer
        make = build("optimizer", node, _partial_=True)
        groups = self._groups(weights) if self.config.trainer.param_groups else weights
        optimizer: Optimizer = explained("optimizer", node, lambda: make(groups))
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
        if self.total_steps is None and TOTAL_STEPS in self.config.scheduler.values():
            raise SettingError(
                f"scheduler ({self.config.scheduler.get('_target_')}) needs the run's length, and data.train is a "
                "stream: set trainer.max_steps, or choose scheduler=none."
            )
        node = {k: self.total_steps if v == TOTAL_STEPS else v for k, v in self.config.scheduler.items()}
        make = build("scheduler", node, _partial_=True)
        scheduler, trainer = explained("scheduler", node, lambda: make(optimizer)), self.config.trainer
        if not isinstance(scheduler, ReduceLROnPlateau) or scheduler.mode == trainer.mode or trainer.by_least_loss:
            return scheduler
        if "mode" in node:
            raise SettingError(
                f"scheduler.mode={scheduler.mode}, but trainer.monitor={trainer.monitor} is best at its "
                f"{trainer.mode}: change it or trainer.monitor_mode."
            )
        return explained("scheduler", node, lambda: make(optimizer, mode=trainer.mode))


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


def _callback(setting: str, node: Node) -> Any:
    callback = build(setting, node)
    methods = [
        name for name in dir(callback) if name.startswith("on_") and callable(getattr(type(callback), name, None))
    ]
    if not any(hasattr(callback, hook) for hook in HOOKS):
        raise SettingError(f"{setting} ({node['_target_']}) would never be called: give it one of {', '.join(HOOKS)}.")
    if unknown := [name for name in methods if name not in HOOKS]:
        log.warning("%s has %s, which no run calls. The hooks are %s.", setting, ", ".join(unknown), ", ".join(HOOKS))
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise SettingError(f"{setting} ({node['_target_']}) needs both state_dict and load_state_dict, or neither.")
    return callback


def build_parts(config: Config) -> Parts:
    """Instantiate the datasets, the task, the model, the metrics and the callbacks, on the CPU."""
    with sharing():
        batches = batch_source(config, "train"), batch_source(config, "val")
    train = batches[0].source
    task = build("task", config.task)
    node = {key: _fact(key, train) if value == FROM_DATA else value for key, value in config.model.items()}
    seed_host(config.seed)
    model = build("model", node)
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
    nodes = {f"callbacks.{name}": node for name, node in config.callbacks.items() if node is not None}
    callbacks = {setting: _callback(setting, node) for setting, node in nodes.items()}
    return Parts(config, *batches, model, task, FrozenWeights(model), WholeSetMetrics(config.metrics), callbacks)
