"""`BalancedStep`: the `balanced` strategy, for a loop of one's own."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from balanced.base_strategy import Setup
from balanced.checks.additivity import find_fault
from balanced.core.ambiguity import Proven
from balanced.core.batch import count_rows, narrow
from balanced.core.devices import DeviceLike, emulated_bf16, resolve_devices
from balanced.core.metrics import LossFn, PendingSums, Sums, add_up, means
from balanced.core.split import make_splitter
from balanced.engine.cuda_graphs.policy import AUTO, DECLARED, declares_graph_safe
from balanced.engine.engine import Engine
from balanced.memory.chunked_loss.heads import chunked
from balanced.memory.recompute import Recomputation
from balanced.optim.update import MakeOptimizer, Update
from balanced.planning.replan import Replanner
from balanced.replication.replicate import refuse_nested
from balanced.replication.sync_batchnorm.layers import POLICIES, scripted_norm
from balanced.utils import pytree, torch_internals
from balanced.utils.errors import RunError, SettingError, one_of, whole_number
from balanced.utils.tensors import to_cpu
from balanced.utils.units import parse_limits
from balanced.whole_batch.loss import WholeBatchLoss, around_forward

STATE_FORMAT = 1


class _OwnWeightsOnly:
    """A loss function that checks once that it uses the replica it is given.

    On virtual devices nothing else would fail: the gradients of every other share would just be lost.
    """

    def __init__(self, loss_fn: LossFn, master: nn.Module) -> None:
        self._loss_fn, self._master, self._checked = loss_fn, master, False

    def __call__(self, model: nn.Module, shard: Any) -> tuple[Any, ...]:
        result = self._loss_fn(model, shard)
        if not self._checked and model is not self._master and torch.is_grad_enabled():
            reached = _leaves(pytree.tensors(result))
            if name := next((name for name, w in self._master.named_parameters() if id(w) in reached), None):
                raise SettingError(
                    f"The loss on another device uses device 0's {name}. In loss_fn(model, shard), reach every "
                    "weight through the argument `model`, and not through a variable from outside."
                )
            self._checked = True
        return result


def _leaves(outputs: list[Tensor]) -> set[int]:
    """The ids of the tensors that a backward pass from `outputs` would give a gradient."""
    seen, todo = set(), [output.grad_fn for output in outputs]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo.extend(parent for parent, _ in node.next_functions)
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


class BalancedStep:
    """A whole optimizer step over several devices, with the gradient that one device would get.

    Args:
        module: The model. It is moved to the first device, and always holds the trained weights.
        loss_fn: `loss_fn(model, shard)` runs on each device. It returns the shard's summed loss and the count
            of its targets, and optionally a dict of metrics: each a sum over that count, or a (sum, count) pair.
            A loss that couples samples is a `WholeBatchLoss`.
        optimizer: Makes an optimizer from the module's parameters, such as `partial(AdamW, lr=1e-3)`.
        devices: `auto`, a count, or a list of indices, strings and `torch.device`s.
        gpu0_bsz: The most rows that device 0 takes per step. None is an even split, and `auto` plans it.
        split: Every device's share of a full batch, in place of `gpu0_bsz`.
        accumulate: Micro-batches per step.
        memory_limit: A budget for all devices or for each, such as `"4GiB"`. The default is their free memory.
        clip_norm: Clip by the global gradient norm.
        precision: `bf16` and `fp16` use autocast; `fp32` and `fp64` leave the dtypes as they are.
        batchnorm: `sync` for statistics of the whole batch, `local` for each share's own.
        graphs: Replay CUDA graphs. `auto` does so where the first steps show that a replay does what the Python would,
            and follows later changes. True is a promise that the Python does the same on every batch.
        shard_optimizer: False keeps the optimizer on device 0, for one that couples different tensors.
        recover: Redo a step in smaller micro-batches when a device runs out of memory.
        recompute: Activation checkpointing of the module's repeated blocks. With `auto`, where memory needs it.
        chunked_loss: Take a wide last layer and its cross-entropy in chunks, so that no device holds all logits.
        dim: The batch axis.
    """

    def __init__(
        self,
        module: nn.Module,
        loss_fn: LossFn,
        optimizer: MakeOptimizer,
        devices: Sequence[DeviceLike] | int | str = "auto",
        gpu0_bsz: int | str | None = None,
        *,
        split: Sequence[int] | None = None,
        accumulate: int = 1,
        memory_limit: Sequence[int | str] | int | str | None = None,
        clip_norm: float | None = None,
        precision: str = "fp32",
        batchnorm: str = "sync",
        graphs: bool | str = False,
        shard_optimizer: bool = True,
        recover: bool = True,
        recompute: bool | str = False,
        chunked_loss: bool = False,
        dim: int = 0,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise SettingError(f"module={module!r} is not an nn.Module: call BalancedStep(module, loss_fn, optimizer).")
        refuse_nested(module)
        if not callable(optimizer):
            raise SettingError(
                f"optimizer is a {type(optimizer).__name__}, but must be a function that makes one from the "
                "parameters, such as partial(torch.optim.AdamW, lr=1e-3)."
            )
        one_of("batchnorm", batchnorm, POLICIES)
        resolved = resolve_devices(devices)
        if precision == "bf16" and (slow := emulated_bf16(resolved, "precision")):
            warnings.warn(slow, stacklevel=2)
        if len(resolved) > 1 and (limit := scripted_norm(module)):
            warnings.warn(limit, stacklevel=2)
        if (auto := gpu0_bsz == "auto") and split is not None:
            raise SettingError(f"gpu0_bsz='auto' and split={split} both set the shares: give only one.")
        if gpu0_bsz is not None and not auto:
            whole_number("gpu0_bsz", gpu0_bsz, 0, ", 'auto' to plan it, or None for an even split")
        splitter = make_splitter(len(resolved), None if auto else gpu0_bsz, split, accumulate)
        limits = parse_limits("memory_limit", memory_limit, len(resolved))
        if isinstance(graphs, str):
            one_of("graphs", graphs, (True, False, AUTO))
            graphs = DECLARED if declares_graph_safe(module, loss_fn) else AUTO
        else:
            graphs = bool(graphs)
        one_of("chunked_loss", chunked_loss, (True, False))
        loss_fn = chunked(loss_fn) if chunked_loss else loss_fn
        setup = Setup(
            module,
            loss_fn,
            optimizer,
            resolved,
            splitter,
            Update(precision, clip_norm),
            batchnorm=batchnorm,
            graphs=graphs,
            shard_optimizer=bool(shard_optimizer),
            recover=recover,
            recomputation=Recomputation(module, recompute, len(resolved)),
        )
        checked = around_forward(loss_fn, partial(_OwnWeightsOnly, master=module))
        self._engine = Engine(replace(setup, loss_fn=around_forward(checked, setup.recomputation.around)), dim)
        self._replanner = Replanner(self._engine, setup, limits, auto, dim) if auto or limits else None
        self._setup, self._dim = setup, dim
        self._last: Sums | None = None
        self._nested_batches = False
        self._proven: Proven = set()

    @property
    def module(self) -> nn.Module:
        """The model, which holds the trained weights."""
        return self._engine.module

    @property
    def optimizer(self) -> Optimizer:
        """For schedulers, `param_groups` and `state_dict`. The step calls it; do not call its `step` yourself."""
        return self._engine.optimizer

    @property
    def metrics(self) -> dict[str, float]:
        """The last step's mean loss and metrics. Reading them waits for the devices."""
        return {} if self._last is None else means(self._last.read())

    def __call__(self, batch: Any) -> Tensor:
        """Take one optimizer step. Returns the batch's mean loss, without waiting for it."""
        size = self._rows(batch)
        self._refuse_gradient_hooks()
        self._nested_batches = not isinstance(batch, Tensor)
        if self._replanner and not self._replanner.covers(batch, size):
            self._replanner.plan(batch, size)
        self._last = cast(Sums, self._engine.train(batch, size))
        return self._last.mean_loss()

    def check(self, batch: Any) -> None:
        """Warn if the loss couples samples, or is a mean where a sum is due. It changes nothing.

        It calls `loss_fn` on a few rows of `batch` on the first device, without dropout or a backward pass.
        """
        size = self._rows(batch)
        shares = self._engine.recovery.training.micro_batches(size)
        try:
            fault = find_fault(self.module, self._setup.loss_fn, batch, size, shares, self._setup.update, dim=self._dim)
        except RunError as error:
            fault = str(error)
        if fault:
            warnings.warn(fault, stacklevel=2)

    def evaluate(self, batches: Iterable[Any]) -> dict[str, float]:
        """The mean loss and metrics over `batches`, such as a DataLoader, in evaluation mode."""
        if isinstance(batches, Tensor | Mapping | tuple):
            batches = [batches]
        parts = []
        for batch in batches:
            if self._nested_batches and isinstance(batch, Tensor):  # a DataLoader's batch is a list too
                raise ValueError("evaluate() takes many batches, but got the tensors of one: pass [batch].")
            size = self._rows(batch)
            most = sum(self._engine.recovery.evaluation.split or [size])  # a split is for batches of its own size
            most = size if isinstance(self._setup.loss_fn, WholeBatchLoss) else most
            for start in range(0, size, most):
                rows = slice(start, min(start + most, size))
                part = narrow(batch, rows, size, self._dim) if most < size else batch
                parts.append(self._engine.evaluate(part, rows.stop - start))
        if not parts:
            raise ValueError("evaluate() got no batches.")
        return means(add_up(PendingSums(parts).result()))

    def refresh(self) -> None:
        """Copy the module to the other devices. Needed only after changing weights through `.data`."""
        self._engine.refresh(force=True)

    def state_dict(self) -> dict[str, Any]:
        """The weights, the unsharded optimizer and the loss scale, on the CPU. It loads on any devices."""
        return {
            "format": STATE_FORMAT,
            "model": to_cpu(self.module.state_dict(), copy=True),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._setup.update.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned."""
        if state.get("format") != STATE_FORMAT:
            raise ValueError(
                f"This state has format {state.get('format')!r}, and this release reads {STATE_FORMAT}: upgrade "
                "balanced if it is newer, or load bare weights with step.module.load_state_dict."
            )
        self.module.load_state_dict(state["model"])
        self.refresh()
        self.optimizer.load_state_dict(state["optimizer"])
        self._setup.update.load_state_dict(state["scaler"])

    def _refuse_gradient_hooks(self) -> None:
        if len(self._engine.streams) > 1 and any(
            torch_internals.has_gradient_hooks(weight) for weight in self._engine.replica_set.master.weights
        ):
            raise SettingError(
                "A parameter has a gradient hook, which would see device 0's share alone. Change the gradient in the "
                "forward pass (torch.nn.utils.prune masks it there), or use BalancedDataParallel."
            )

    def _rows(self, batch: Any) -> int:
        if not (size := count_rows(batch, self._dim, proven=self._proven)):
            raise ValueError(f"The batch has no tensor with rows on axis {self._dim}.")
        return size
