"""What people would write without this project. None of it computes a metric or writes a log."""

import logging
import os
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from balanced.comm.world import World
from balanced.optim.update import Update
from balanced.strategies.dp import Recast
from balanced.training.build import Parts
from balanced.training.tasks import Classification
from benchmarks.timing import CHECKED_STEPS, Finished, Result, Stopwatch

Step = Callable[[Tensor, Tensor], Tensor]


def _autocast(device: torch.device, cache: bool = True) -> AbstractContextManager[Any]:
    return torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda", cache_enabled=cache)


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), targets.flatten())


def _objective(net: nn.Module, parts: Parts) -> Step:
    """The mean loss, by torch's own function for our models, and by their task for other people's."""

    def by_task(x: Tensor, y: Tensor) -> Tensor:
        loss, count = parts.task(net, (x, y))
        return cast(Tensor, loss / count)

    return (lambda x, y: _loss(net(x), y)) if isinstance(parts.task, Classification) else by_task


def _optimizer(model: nn.Module, parts: Parts) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), parts.config.optimizer["lr"], fused=next(model.parameters()).is_cuda)


def _loader(parts: Parts, device: torch.device, world: World) -> DataLoader[Any]:
    rows = Subset(parts.train.dataset, range(world.rank, len(parts.train), world.size))
    size, workers = parts.config.trainer.batch_size // world.size, parts.config.trainer.workers
    return DataLoader(rows, size, num_workers=workers, pin_memory=device.type == "cuda")


def _timekeeper(watch: Stopwatch, world: World) -> Callable[[int, Tensor], None]:
    """To be called after each step, with its number from 1 and its loss."""
    losses = []

    def stepped(number: int, loss: Tensor) -> None:
        if number <= CHECKED_STEPS:
            losses.append(loss.item())
        if number == CHECKED_STEPS:
            watch.check(float(sum(world.gather(sum(losses)))) / len(losses) / world.size)
        watch.stepped(number)

    return stepped


def _drive(step: Step, parts: Parts, watch: Stopwatch, world: World) -> Result:
    device, stepped = watch.devices[0], _timekeeper(watch, world)
    with suppress(Finished):
        for number, (x, y) in enumerate(_loader(parts, device, world), 1):
            loss = step(x.to(device, non_blocking=True), y.to(device, non_blocking=True))
            stepped(number, loss)
    return watch.result()


def _ordinary(net: nn.Module, parts: Parts, watch: Stopwatch, world: World, compiled: bool = False) -> Result:
    optimizer, objective = _optimizer(net, parts), _objective(net, parts)

    def forward(x: Tensor, y: Tensor) -> Tensor:
        with _autocast(x.device):
            return objective(x, y)

    run = torch.compile(forward, mode="reduce-overhead", dynamic=False) if compiled else forward

    def step(x: Tensor, y: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = run(x, y)
        loss.backward()
        optimizer.step()
        return loss

    return _drive(step, parts, watch, world)


def eager(parts: Parts, watch: Stopwatch, world: World) -> Result:
    """A plain loop on one device."""
    return _ordinary(parts.model.to(watch.devices[0]), parts, watch, world)


def compiled(parts: Parts, watch: Stopwatch, world: World) -> Result:
    """The plain loop under `torch.compile`."""
    return _ordinary(parts.model.to(watch.devices[0]), parts, watch, world, compiled=True)


def data_parallel(parts: Parts, watch: Stopwatch, world: World) -> Result:
    """torch's DataParallel, kept in bf16: in its own fp16, without loss scaling, it fails the loss check."""
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")
    model = Recast(parts.model.to(watch.devices[0]), Update("bf16"))
    return _ordinary(nn.DataParallel(model, list(watch.devices)), parts, watch, world)


def wrapper(parts: Parts, watch: Stopwatch, world: World, batchnorm: str = "sync") -> Result:
    """The loop of `data_parallel` after changing its import."""
    from balanced import BalancedDataParallel

    net = BalancedDataParallel(None, parts.model.to(watch.devices[0]), watch.devices, batchnorm=batchnorm)
    return _ordinary(net, parts, watch, world)


def distributed(parts: Parts, watch: Stopwatch, world: World) -> Result:
    """The plain loop under torch's DistributedDataParallel."""
    return _ordinary(nn.parallel.DistributedDataParallel(parts.model.to(watch.devices[0])), parts, watch, world)


def graphed(parts: Parts, watch: Stopwatch, world: World) -> Result:
    """Forward and backward as one CUDA graph, as torch's notes on graphs describe."""
    device = watch.devices[0]
    model = parts.model.to(device)
    optimizer, graph, stream = _optimizer(model, parts), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    inputs, targets = (tensor.to(device) for tensor in next(iter(_loader(parts, device, world))))

    def forward_backward() -> Tensor:
        with _autocast(device, cache=False):
            loss = _objective(model, parts)(inputs, targets)
        loss.backward()
        return loss.detach()

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        forward_backward()
    optimizer.zero_grad()
    with torch.cuda.graph(graph, stream=stream):
        loss = forward_backward()

    def step(x: Tensor, y: Tensor) -> Tensor:
        inputs.copy_(x)
        targets.copy_(y)
        graph.replay()
        optimizer.step()
        return loss

    return _drive(step, parts, watch, world)


def lightning(parts: Parts, watch: Stopwatch, world: World, strategy: str = "auto") -> Result:
    """Lightning's Trainer, with its logging and checkpoints off."""
    import lightning as L
    from lightning.fabric.plugins.environments import LightningEnvironment

    device, stepped = watch.devices[0], _timekeeper(watch, world)

    class Module(L.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = parts.model

        def training_step(self, batch: list[Tensor]) -> Tensor:
            return _objective(self.model, parts)(*batch)

        def on_train_batch_end(self, outputs: dict[str, Tensor], batch: Any, index: int) -> None:
            stepped(index + 1, outputs["loss"])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return _optimizer(self.model, parts)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    precision = "bf16-mixed" if device.type == "cuda" else "32-true"
    plugins = [LightningEnvironment()]  # or it would look for a cluster
    if strategy == "ddp":
        os.environ["LOCAL_RANK"] = str(world.rank)  # it then joins these processes and starts none
    layout = {"accelerator": device.type, "strategy": strategy, "devices": world.size, "use_distributed_sampler": False}
    with suppress(Finished), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = L.Trainer(precision=precision, max_epochs=1, plugins=plugins, **layout, **quiet)
        trainer.fit(Module(), _loader(parts, device, world))
    return watch.result()
