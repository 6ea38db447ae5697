"""`metrics.NAME`: torchmetrics objects over a whole dataset, for figures that are no sums, such as AUROC."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from balanced.training.config import Node
from balanced.training.instantiate import build
from balanced.utils import pytree
from balanced.utils.errors import RunError, SettingError

# Some metrics decide anew in each update whether they were given logits, so the updates are as few as memory allows.
_HELD_BYTES = 2**28
Inputs = tuple[Any, ...]  # of a metric's `update`


def inputs_and_targets(batch: Any) -> tuple[Any, Any] | None:
    """The two parts of a batch that is (input, target) or a dict with `labels`. None for any other."""
    if isinstance(batch, Mapping) and "labels" in batch:
        return {key: value for key, value in batch.items() if key != "labels"}, batch["labels"]
    return (batch[0], batch[1]) if isinstance(batch, tuple | list) and len(batch) == 2 else None


def model_output(model: nn.Module, inputs: Any) -> Any:
    """The model's output, or its `logits`. A dict's entries are keyword arguments."""
    output = model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
    return getattr(output, "logits", output)


def metric_inputs(task: Any, model: nn.Module, batch: Any) -> Inputs:
    """What the task's method of this name returns. Without one, the model's output and the targets."""
    if hasattr(task, "metric_inputs"):
        inputs = task.metric_inputs(model, batch)
        return inputs if isinstance(inputs, tuple) else (inputs,)
    if (pair := inputs_and_targets(batch)) is None:
        raise RunError(
            "The batch is neither (input, target) nor a dict with `labels`, so nothing says what to give the metrics: "
            "give the task a method metric_inputs(model, batch) that returns (predictions, targets)."
        )
    return model_output(model, pair[0]), pair[1]


def _form(inputs: Inputs) -> list[Any]:
    """Shards of one form can be joined."""
    return [
        (x.shape[1:], x.dtype) if isinstance(x, Tensor) and x.dim() else list if type(x) is list else object()
        for x in inputs
    ]


def _joined(shards: Sequence[Any]) -> Any:
    if len(shards) == 1:
        return shards[0]
    return torch.cat(list(shards)) if isinstance(shards[0], Tensor) else [entry for each in shards for entry in each]


def _for_metric(metric: Any, inputs: Inputs) -> Inputs:
    """A binary metric wants one score where a classifier of two classes gives two."""
    if type(metric).__name__.startswith("Binary") and len(inputs) == 2 and all(map(torch.is_tensor, inputs)):
        scores, targets = inputs
        if scores.shape == (*targets.shape, 2):
            probabilities = bool((scores >= 0).all() and ((scores.sum(-1) - 1).abs() < 1e-3).all())
            return (scores if probabilities else scores.softmax(-1))[..., 1], targets
    return inputs


def _numbers(name: str, value: Any) -> dict[str, float]:
    """A metric may give a number for each class, or a dict."""
    if isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        parts = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {tag: number for key, part in parts for tag, number in _numbers(f"{name}/{key}", part).items()}
    return {name: float(value)}


class WholeSetMetrics:
    """The configured metrics. They live on rank 0's host, where they take no GPU's memory."""

    def __init__(self, nodes: Mapping[str, Node | None]) -> None:
        self._metrics = {name: build(f"metrics.{name}", node) for name, node in nodes.items() if node is not None}
        self._held: list[Inputs] = []
        self._bytes = 0
        for name, metric in self._metrics.items():
            if name in ("loss", "count") or not isinstance(name, str):
                raise SettingError(f"metrics.{name}: a metric cannot be called {name!r}. Choose another name.")
            if not all(hasattr(metric, method) for method in ("update", "compute", "reset")):
                raise SettingError(
                    f"metrics.{name} is a {type(metric).__name__}, with no update, compute and reset: "
                    "name a class of torchmetrics, such as torchmetrics.AUROC."
                )
            for part in metric.modules() if isinstance(metric, nn.Module) else ():
                if hasattr(part, "distributed_available_fn"):  # or it would wait for the other ranks
                    vars(part)["distributed_available_fn"] = lambda: False

    @property
    def names(self) -> list[str]:
        return list(self._metrics)

    def best_at_min(self, name: str) -> bool:
        """Whether the metric of that name says that lower is better."""
        return getattr(self._metrics.get(name), "higher_is_better", None) is False

    def reset(self) -> None:
        self._held, self._bytes = [], 0
        for metric in self._metrics.values():
            metric.reset()

    def add(self, shards: Sequence[Inputs]) -> None:
        """Take the inputs that each shard of a batch gave."""
        self._held += shards
        self._bytes += sum(tensor.nbytes for tensor in pytree.tensors(list(shards)))
        if self._bytes > _HELD_BYTES:
            self.update()

    def update(self) -> None:
        """Pass on what is held."""
        held, self._held, self._bytes = self._held, [], 0
        for _, group in groupby(held, _form):
            inputs = tuple(map(_joined, zip(*group, strict=True)))
            for name, metric in self._metrics.items():
                with _naming(name, inputs):
                    metric.update(*_for_metric(metric, inputs))

    def compute(self) -> dict[str, float]:
        """The figures of all that was added since `reset`."""
        self.update()
        found: dict[str, float] = {}
        for name, metric in self._metrics.items():
            with _naming(name):
                found |= _numbers(name, metric.compute())
        self.reset()
        return found

    def figure_names(self) -> list[str] | None:
        """The names that `compute` gives. None if too few samples were added to tell."""
        with warnings.catch_warnings(), suppress(RunError):
            warnings.simplefilter("ignore")  # as of classes that these samples lack
            return list(self.compute())
        return None


@contextmanager
def _naming(name: str, inputs: Inputs = ()) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        forms = [f"{list(x.shape)} ({x.dtype})" if isinstance(x, Tensor) else f"a {type(x).__name__}" for x in inputs]
        given = f" on {' and '.join(forms)}" if forms else ""
        raise RunError(
            f"metrics.{name} failed{given}: {' '.join(str(error).split()).rstrip('.')}. Check its settings, or give "
            "the task a method metric_inputs(model, batch) that returns what this metric takes."
        ) from None
