"""A few batches under a strategy and in a plain loop on one device, and why they differ if they do."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from balanced import tree
from balanced.batch import cut
from balanced.devices import CPU
from balanced.errors import GraphError
from balanced.replicas.batchnorm import norm_layers, normalises, scripted_norm
from balanced.split import spans
from balanced.strategies import BUILDERS
from balanced.sums import LossFn, add_up, score
from balanced.training.config import Config
from balanced.training.head import wide_head
from balanced.training.layout import Layout
from balanced.training.order import Order, seed_step
from balanced.training.parts import build_parts
from balanced.training.planning import planned
from balanced.training.prepare import make_setup
from balanced.training.tasks import Classification
from balanced.world import World

Record = dict[tuple[str, str, int], Tensor | None]  # by (kind, name, step)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


class _Recorder(torch.optim.Optimizer):
    """Keeps each gradient as its state, and moves nothing."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__(weights, {})

    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                self.state[weight].setdefault("grads", []).append(weight.grad.detach().to_dense().to(CPU, copy=True))


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    error: float


def _without_dropout(model: nn.Module) -> bool:
    """True if there was any. Attention and recurrent layers keep their rate in a number of their own."""
    rates: list[tuple[nn.Module, str]] = [(m, "p") for m in model.modules() if isinstance(m, _DROPOUTS)]
    rates += [(m, k) for m in model.modules() for k, v in vars(m).items() if "dropout" in k and isinstance(v, float)]
    active = [(module, key) for module, key in rates if getattr(module, key)]
    for module, key in active:
        setattr(module, key, 0.0)
    return bool(active)


def _copied(model: nn.Module) -> nn.Module:
    clone = copy.deepcopy(model)
    for weight in clone.parameters():
        if not weight.is_leaf:  # TorchScript's copies are not, and would get no gradient
            weight.detach_().requires_grad_()
    return clone


def _unsliced(task: LossFn) -> LossFn:
    """The default task as it calls the model's `forward`. Any other stays as it is."""
    if isinstance(task, Classification):
        object.__setattr__(task := copy.copy(task), "sliced", False)  # a subclass may have another constructor
    return task


class Trial:
    steps = 4  # a graph is captured in the second, checked in the third and trusted in the fourth

    def __init__(self, config: Config, layout: Layout, world: World) -> None:
        self._world, self.notes, self.reduction = world, [], config.parallel.reduction
        # In fp64 rounding cannot be mistaken for a fault.
        for self.precision, self.tolerance in ("fp64", 1e-8), ("fp32", 2e-3):
            trainer = replace(config.trainer, precision=self.precision, clip_norm=None, compile=False)
            self.parts = build_parts(replace(config, trainer=trainer))
            if self.precision == "fp32" or self._takes_fp64():
                break
            self.notes.append("The model does not run in fp64, so small faults may hide in the rounding.")
        if _without_dropout(self.parts.model):
            self.notes.append(
                "Dropout is off for this check: each replica draws masks of its own, so they never match."
            )
        self.setup = make_setup(self.parts, layout, world)
        self.layout = planned(self.parts, layout, self.setup) if layout.auto else layout
        order = Order(len(self.parts.train), layout.batch_size, config.seed, shuffle=True)
        self._samples = []
        for step, indices in order.batches(0, self.steps):
            seed_step(config.seed, step, 0, [])
            self._samples.append(self.parts.train.samples(indices))
        self.batches = [(self.parts.train.join(samples), len(samples)) for samples in self._samples]
        self._pristine = _copied(self.parts.model)

    def _takes_fp64(self) -> bool:
        try:
            with torch.no_grad():
                self.parts.task(_copied(self.parts.model), self.parts.train.batch([0, 0]))
        except RuntimeError as error:
            if "Double" in str(error) or "double" in str(error) or "float64" in str(error):
                return False
            raise
        return True

    def under_strategy(self) -> Record | str:
        """What the strategy computed, or why its graphs were refused."""
        world, splitter, model = self._world, self.layout.splitter, self.parts.model
        setup = replace(self.setup, make_optimizer=_Recorder, splitter=splitter, recover=False)
        setup = replace(setup, shard_optimizer=None if self.layout.strategy == "ddp" else setup.shard_optimizer)
        strategy, record = BUILDERS[self.layout.strategy](setup), Record()
        counts = dict.fromkeys(range(len(list(model.parameters()))), 0)
        try:
            for step, (_, size) in enumerate(self.batches):
                seed_step(0, step, world.rank, {lane.device for lane in strategy.lanes if lane.stream})
                sums = strategy.train(self._own_rows(step), size)
                read = add_up(world.gather(sums.read() if sums else {}))
                record["loss", "", step] = torch.tensor(read["loss"] / (read["count"] or 1), dtype=torch.float64)
                state = strategy.optimizer.state_dict()["state"]
                for i, (name, _) in enumerate(model.named_parameters()):
                    grads = state.get(i, {}).get("grads", [])
                    record["gradient", name, step] = grads[-1] if len(grads) > counts[i] else None
                    counts[i] = len(grads)
        except GraphError as error:
            return str(error)
        finally:
            strategy.close()
        return record | _buffers(model)

    def _own_rows(self, step: int) -> Any:
        if self._world.size == 1:
            return self.batches[step][0]
        samples = self._samples[step]
        own = [one for micro in self.layout.splitter.rows(len(samples)) for one in samples[micro[self._world.rank]]]
        return self.parts.train.join(own) if own else None

    def on_one_device(
        self,
        seed: int = 0,
        pieces: bool = False,
        change: Callable[[nn.Module], Any] | None = None,
        sliced: bool = False,
    ) -> Record:
        """A plain loop. With `pieces` it runs the strategy's shares one after another."""
        device, record = self.layout.devices[0], Record()
        model, task = _copied(self._pristine).to(device), self.parts.task if sliced else _unsliced(self.parts.task)
        if change:
            change(model)
        for step, (batch, size) in enumerate(self.batches):
            seed_step(seed, step, 0, [device] if device.type == "cuda" else [])
            sizes = [n for micro in self.layout.splitter.micro_batches(size) for n in micro if n] if pieces else [size]
            shards = [tree.map_tensors(lambda t: t.to(device), cut(batch, rows, size)) for rows in spans(sizes)]
            scored = [score(task(model, shard)) for shard in shards]
            loss = torch.stack([loss for loss, _ in scored]).sum() / (sum(float(s.count) for _, s in scored) or 1)
            model.zero_grad()
            loss.backward()
            record["loss", "", step] = loss.detach().cpu()
            for name, weight in model.named_parameters():
                record["gradient", name, step] = None if weight.grad is None else weight.grad.to_dense().cpu()
        return record | _buffers(model)

    @torch.no_grad()
    def returns_a_mean(self) -> bool:
        """A sum doubles when every sample comes twice, and a mean stays."""
        device, samples = self.layout.devices[0], self._samples[0]
        samples = samples[: max(1, len(samples) // 2)]  # twice these need no more memory than a batch

        def loss(times: int) -> float:
            batch = tree.map_tensors(lambda t: t.to(device), self.parts.train.join(list(samples) * times))
            return float(score(self.parts.task(_copied(self._pristine).to(device), batch))[0])

        once = loss(1)
        return abs(loss(2) - once) < self.tolerance * abs(once)


def _buffers(model: nn.Module) -> Record:
    saved = model.state_dict()
    return {("buffer", name, 0): buffer.cpu() for name, buffer in model.named_buffers() if name in saved}


def differences(got: Record, expected: Record, tolerance: float) -> tuple[list[Difference], float]:
    """What differs, the worst first, and the largest error of all."""
    # A gradient that is zero in theory, such as a bias's before BatchNorm, is all rounding.
    floor = 1e-4 * max(
        (float(v.norm()) for k, v in expected.items() if k[0] == "gradient" and v is not None), default=0
    )
    worst: dict[tuple[str, str], float] = {}
    for key, want in expected.items():
        have, error = got.get(key), 0.0
        if have is None or want is None or have.shape != want.shape:
            error = 0.0 if have is want else float("inf")
        elif not torch.equal(have, want):
            scale = max(float(want.double().norm()), floor if key[0] == "gradient" else 0.0, 1e-300)
            error = float(((have.double() - want.double()).norm() / scale).nan_to_num(float("inf")))
        worst[key[:2]] = max(worst.get(key[:2], 0.0), error)
    found = [Difference(kind, name, error) for (kind, name), error in worst.items() if error > tolerance]
    return sorted(found, key=lambda each: (each.kind != "loss", -each.error)), max(worst.values())


def likely_causes(trial: Trial, expected: Record, found: list[Difference]) -> list[str]:
    """Each cause is put to a test on one device."""

    def differ(a: Record, b: Record, buffers: bool = True) -> bool:
        return any(buffers or each.kind != "buffer" for each in differences(a, b, trial.tolerance)[0])

    def freeze_norms(model: nn.Module) -> None:
        for layer in norm_layers(list(model.modules())):
            vars(layer)["forward"] = lambda x: x

    if differ(trial.on_one_device(seed=1), expected):
        return [
            "dropout or other randomness that this check cannot switch off. Each replica draws its own numbers, "
            "which is harmless; set the rate to 0 to check the rest."
        ]
    if limit := scripted_norm(trial.setup.module):
        return [limit]
    if wide_head(trial.setup.module) and differ(trial.on_one_device(sliced=True), expected):
        return ["the model's forward is not head(before_head(...)). Make it so, or use +task.sliced=false."]
    causes, layout, setup = [], trial.layout, trial.setup
    if normalises(setup.module):
        if layout.strategy == "dp":
            causes.append("BatchNorm, which dp runs on each share alone. Use parallel=balanced or parallel=ddp.")
        elif setup.batchnorm != "sync":
            causes.append(f"BatchNorm, which parallel.batchnorm={setup.batchnorm} runs on each share alone. Use sync.")
        if layout.splitter.accumulate > 1:
            causes.append("BatchNorm, which sees one micro-batch at a time. Use trainer.accumulate=1.")
    if trial.reduction != "exact":
        causes.append(
            f"parallel.reduction={trial.reduction}, which weights every share alike, whatever its size. Use exact."
        )
    if trial.returns_a_mean():
        causes.append(
            "the loss is a mean where a sum is due: it does not grow with the batch. "
            "Return the sum (reduction='sum') and the count of targets."
        )
    elif differ(trial.on_one_device(pieces=True, change=freeze_norms), trial.on_one_device(change=freeze_norms), False):
        causes.append(
            "the model or the loss couples samples (a mean over the batch, in-batch negatives), or depends on the "
            "number of calls: on one device too, the shares do not add up to the batch. "
            "A loss that needs the whole batch works under parallel=balanced_gather."
        )
    if not causes and all(each.kind == "buffer" for each in found):
        causes.append("a buffer that forward updates from the data. Only one replica's update is kept.")
    if not causes and setup.graphs:
        causes.append("Python branching under a CUDA graph, which a replay skips. Use parallel.graphs=false.")
    return causes or ["none found. If the devices differ in kind, their kernels may; otherwise please report it."]
