"""A few steps under a strategy and in a plain loop on one device, and why they differ if they do."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from balanced.base_strategy import Setup, Strategy
from balanced.checks.additivity import MEAN_LOSS, DtypesSeen, disable_dropout, find_fault
from balanced.comm.world import World
from balanced.core.batch import cut
from balanced.core.devices import CPU, caller_stream, current_gpu
from balanced.core.metrics import LossFn, add_up, score
from balanced.core.split import spans
from balanced.memory.chunked_loss.heads import wide_heads
from balanced.optim.update import Update, fuse, needs_closure
from balanced.replication.sync_batchnorm.layers import norm_layers, normalises, scripted_norm
from balanced.strategies import BUILDERS
from balanced.training.build import build_parts
from balanced.training.chunking import chunked_task
from balanced.training.config import Config
from balanced.training.graphs import wants_graphs
from balanced.training.layout import Layout
from balanced.training.loading.order import Order, seed_step
from balanced.training.parity.comparison import Difference, Record, RowCount, differences, distance, norm, state_of
from balanced.training.planning import planned
from balanced.training.strategy_setup import make_setup
from balanced.training.tasks import Classification
from balanced.utils import pytree
from balanced.utils.errors import RunError
from balanced.utils.seeding import mix
from balanced.whole_batch.features import Features, concatenate
from balanced.whole_batch.loss import WholeBatchLoss


class _Recorder(torch.optim.Optimizer):
    """Keeps each gradient as its state, and moves nothing."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__(weights, {})

    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            if weight.grad is not None:
                self.state[weight].setdefault("grads", []).append(weight.grad.detach().to_dense().to(CPU, copy=True))


def _copied(model: nn.Module) -> nn.Module:
    clone = copy.deepcopy(model)
    for weight in clone.parameters():
        if not weight.is_leaf:  # TorchScript's copies are not, and would get no gradient
            weight.detach_().requires_grad_()
    return clone


def _unsliced(task: LossFn) -> LossFn:
    """A built-in task without the chunked loss. Any other stays as it is."""
    if isinstance(task, Classification):
        object.__setattr__(task := copy.copy(task), "sliced", False)  # a subclass may have another constructor
    return task


class ParityCheck:
    """Runs some batches under a strategy and on one device: at fixed weights, then with the configured optimizer."""

    steps = 4  # a graph is captured in the second, checked in the third and trusted in the fourth

    def __init__(self, config: Config, layout: Layout, world: World) -> None:
        self._world, self.notes, self.reduction = world, [], config.parallel.reduction
        self._clip_norm = config.trainer.clip_norm
        # In fp64 rounding cannot be mistaken for a fault.
        for self.precision, self.tolerance in ("fp64", 1e-8), ("fp32", 2e-3):
            trainer = replace(config.trainer, precision=self.precision, clip_norm=None, compile=False)
            self.parts = build_parts(replace(config, trainer=trainer))
            if self.precision == "fp32" or self._takes_fp64(layout.own_devices(world)[0]):
                break
            self.notes.append("The model does not run in fp64, so small faults may hide in the rounding.")
        if disable_dropout(self.parts.model):
            self.notes.append(
                "Dropout is off for this check: each replica draws masks of its own, so they never match."
            )
        self._rows = RowCount(layout.own_devices(world), active=False)
        self.setup = make_setup(replace(self.parts, task=self._rows.task(self.parts.task)), layout, world)
        self.setup = replace(self.setup, graphs=wants_graphs(self.parts, layout))
        self.layout = planned(self.parts, layout, self.setup) if layout.auto else layout
        source = self.parts.train_batches.first(self.steps * layout.batch_size)
        order = Order(len(source), layout.batch_size, config.seed, shuffle=True)
        self._samples = []
        for step, indices in order.batches(0, self.steps):
            seed_step(config.seed, step, 0, [])
            self._samples.append(source.samples(indices))
        self.batches = [(self._divisible(samples), len(samples)) for samples in self._samples]
        self._pristine = _copied(self.parts.model)

    def _takes_fp64(self, device: torch.device) -> bool:
        model = _copied(self.parts.model).to(device)
        batch = pytree.map_tensors(lambda t: t.to(device), self.parts.train.batch([0, 0]))
        try:
            with DtypesSeen() as seen, current_gpu(device):
                self.parts.task(model, batch)
        except RuntimeError as error:
            if "double" in str(error).lower() or "float64" in str(error) or "same type" in str(error):
                return False
            raise
        if seen.differentiated - {torch.float64}:
            self.tolerance = 1e-4
            self.notes.append("The model or the task casts some values to fp32, so the tolerance is wider.")
        return True

    def _divisible(self, samples: list[Any]) -> Any:
        """What the loader would hand to a strategy for these very samples."""
        return replace(self.parts.train, dataset=samples).divisible(range(len(samples)), mix("check"))

    def _own_batch(self, step: int) -> Any:
        if self._world.size == 1:
            return self.batches[step][0]
        samples = self._samples[step]
        own = [one for micro in self.layout.splitter.rows(len(samples)) for one in samples[micro[self._world.rank]]]
        return self._divisible(own) if own else None

    def _stepping(self, setup: Setup, record: Record) -> Iterator[tuple[int, Strategy]]:
        world, layout = self._world, self.layout
        setup = replace(setup, splitter=layout.splitter, state_split=layout.state_split, recover=False)
        with closing(BUILDERS[self.layout.strategy](setup)) as strategy:
            for step, (_, size) in enumerate(self.batches):
                seed_step(0, step, world.rank, {stream.device for stream in strategy.streams if stream.cuda})
                sums = strategy.train(self._own_batch(step), size)
                read = add_up(world.gather(sums.read() if sums else {}))
                record["loss", "", step] = torch.tensor(read["loss"] / (read["count"] or 1), dtype=torch.float64)
                yield step, strategy
            with strategy.weights.collected():
                record |= state_of(setup.module)

    def under_strategy(self) -> Record:
        """The strategy's losses and gradients at fixed weights, and its state afterwards. It counts the rows too."""
        model, record = self.parts.model, Record()
        self._count_outputs(model, self._rows)
        setup, self._rows.active = replace(self.setup, make_optimizer=_Recorder), True
        if self.layout.capabilities.process_per_device:  # torch's ZeRO would refuse the recorder
            setup = replace(setup, shard_optimizer=None)
        counts = dict.fromkeys(range(len(list(model.parameters()))), 0)
        for step, strategy in self._stepping(setup, record):
            self._rows.active = False  # later steps may replay a graph, which runs no Python
            state = strategy.optimizer.state_dict()["state"]
            for i, (name, _) in enumerate(model.named_parameters()):
                grads = state.get(i, {}).get("grads", [])
                record["gradient", name, step] = grads[-1] if len(grads) > counts[i] else None
                counts[i] = len(grads)
        self._ranks = self._world.gather(self._rows)
        return record

    def trained_under_strategy(self) -> Record:
        """The strategy's losses, weights and buffers with the configured optimizer."""
        record, update = Record(), Update(self.precision, self._clip_norm)
        self.parts.model.cpu()  # or its device would hold two models
        for _ in self._stepping(replace(self.setup, module=_copied(self._pristine), update=update), record):
            pass
        return record

    def _count_outputs(self, model: nn.Module, count: RowCount) -> None:
        if self.layout.capabilities.gathers_outputs and not isinstance(model, torch.jit.ScriptModule):
            model.register_forward_hook(count.hook())

    def rows(self) -> tuple[list[float], float]:
        """The rows that each device ran of the first batch, and those of one device."""
        model, alone, size = self._new_model(), RowCount(self.layout.devices[:1]), self.batches[0][1]
        self._count_outputs(model, alone)
        self._loss(model, alone.task(_unsliced(self.parts.task)), 0, seed=0)
        outputs = self._rows.gathered and alone.by_device(True)[0] >= size
        return [rows for rank in self._ranks for rows in rank.by_device(outputs)], alone.by_device(outputs)[0]

    def _loss(self, model: nn.Module, task: LossFn, step: int, seed: int, pieces: bool = False) -> Tensor:
        (batch, size), device = self.batches[step], self.layout.devices[0]
        seed_step(seed, step, 0, [device] if device.type == "cuda" else [])
        sizes = [n for micro in self.layout.splitter.micro_batches(size) for n in micro if n] if pieces else [size]
        if pieces and self._world.size > 1:  # each rank collates its own samples
            shards = [self.parts.train.join(self._samples[step][rows]) for rows in spans(sizes)]
        else:
            shards = [cut(batch, rows, size) for rows in spans(sizes)]
        with current_gpu(device):
            loaded = (pytree.map_tensors(lambda t: t.to(device), shard) for shard in shards)
            if pieces and isinstance(task, WholeBatchLoss):
                stream = caller_stream(0, device)
                features = [Features.of(task.forward(model, shard), None, stream) for shard in loaded]
                scored = [score(task.loss(model, concatenate(features, stream).value()))]
            else:
                scored = [score(task(model, shard)) for shard in loaded]
        return torch.stack([loss for loss, _ in scored]).sum() / (sum(float(s.count) for _, s in scored) or 1)

    def on_one_device(
        self,
        seed: int = 0,
        pieces: bool = False,
        change: Callable[[nn.Module], Any] | None = None,
        sliced: bool = False,
    ) -> Record:
        """A plain loop at fixed weights. With `pieces` it runs the strategy's shares one after another."""
        model, record = self._new_model(), Record()
        task = chunked_task(self.parts, self.layout) if sliced else _unsliced(self.parts.task)
        if change:
            change(model)
        for step in range(self.steps):
            loss = self._loss(model, task, step, seed, pieces)
            model.zero_grad()
            loss.backward()
            record["loss", "", step] = loss.detach().cpu()
            for name, weight in model.named_parameters():
                record["gradient", name, step] = None if weight.grad is None else weight.grad.to_dense().cpu()
        return record | state_of(model)

    def trained_on_one_device(self, noise: Mapping[str, float] | None = None) -> Record:
        """A plain loop with the configured optimizer. `noise` is a deviation to add to each weight's gradient."""
        model, record = self._new_model(), Record()
        fuse(optimizer := self.parts.make_optimizer(list(model.parameters())))
        for step in range(self.steps):

            def gradient(step: int = step) -> Tensor:
                model.zero_grad()
                loss = self._loss(model, _unsliced(self.parts.task), step, seed=bool(noise))
                loss.backward()
                record.setdefault(("loss", "", step), loss.detach().cpu())
                grads = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
                total = sum(norm(grad.to_dense()) ** 2 for grad in grads.values()) ** 0.5 if self._clip_norm else 0
                for name, grad in grads.items():
                    if noise and not grad.is_sparse:
                        grad.add_(torch.randn_like(grad), alpha=noise.get(name, 0))
                    if self._clip_norm:
                        grad.mul_(min(1, self._clip_norm / (total + 1e-6)))
                return loss.detach()

            if needs_closure(optimizer):
                optimizer.step(gradient)  # type: ignore[arg-type]
            else:
                gradient()
                optimizer.step()
        return record | state_of(model)

    def training_differences(self, got: Record, gradients: tuple[Record, Record]) -> tuple[list[Difference], float]:
        """How `got` differs from a plain loop's training. `gradients` are both sides' at fixed weights.

        Adam turns the rounding of a gradient that is zero in theory into a whole step. So a second loop, with noise of
        that size in its gradients, measures how far apart two correct runs can end.
        """
        expected, start = self.trained_on_one_device(), state_of(self._pristine)
        found, largest = differences(got, expected, self.tolerance, start=start)
        if not found:
            return found, largest
        noise: dict[str, float] = {}
        for key, own in gradients[0].items():
            if key[0] == "gradient" and own is not None and (other := gradients[1][key]) is not None:
                noise[key[1]] = max(noise.get(key[1], 0), 2 * distance(own, other) / max(own.numel(), 1) ** 0.5)
        noisy, eps = self.trained_on_one_device(noise), torch.finfo(self.parts.train.dtype).eps
        slack = {
            key: 10 * (distance(want, other) + eps * norm(want))
            for key, want in expected.items()
            if want is not None and (other := noisy.get(key)) is not None and other.shape == want.shape
        }
        return differences(got, expected, self.tolerance, slack, start)

    def written_weights(self, expected: Record) -> list[str]:
        """The names of the weights that the forward pass changed."""
        found, _ = differences(state_of(self._pristine), {k: v for k, v in expected.items() if k[0] == "weight"}, 0)
        return [each.name for each in found]

    def returns_a_mean(self) -> bool:
        """Whether the check before the first step finds a mean where a sum is due."""
        (batch, size), layout = self.batches[0], self.layout
        shares, gathered = layout.splitter.micro_batches(size), not layout.capabilities.loss_in_replicas
        with suppress(RunError):  # the other causes are still worth testing
            fault = find_fault(self._new_model(), self.parts.task, batch, size, shares, Update(), gathered=gathered)
            return fault == MEAN_LOSS
        return False

    def _new_model(self) -> nn.Module:
        return _copied(self._pristine).to(self.layout.devices[0])


def likely_causes(check: ParityCheck, expected: Record, found: list[Difference]) -> list[str]:
    """Why the strategy differs from one device, in words. Each cause is put to a test on one device."""

    def differ(a: Record, b: Record, buffers: bool = True) -> bool:
        return any(buffers or each.kind not in ("buffer", "weight") for each in differences(a, b, check.tolerance)[0])

    def freeze_norms(model: nn.Module) -> None:
        for layer in norm_layers(list(model.modules())):
            vars(layer)["forward"] = lambda x: x

    if differ(check.on_one_device(seed=1), expected):
        return [
            "dropout or other randomness that this check cannot switch off. Each replica draws its own numbers, "
            "which is harmless; set the rate to 0 to check the rest."
        ]
    if limit := scripted_norm(check.setup.module):
        return [limit]
    if wide_heads(check.setup.module) and differ(check.on_one_device(sliced=True), expected):
        return ["the chunked loss. Use trainer.chunked_loss=false."]
    causes, layout, setup = [], check.layout, check.setup
    if normalises(setup.module):
        if layout.capabilities.even_chunks:
            causes.append("BatchNorm, which dp runs on each share alone. Use parallel=balanced or parallel=ddp.")
        elif setup.batchnorm != "sync":
            causes.append(f"BatchNorm, which parallel.batchnorm={setup.batchnorm} runs on each share alone. Use sync.")
        if layout.splitter.accumulate > 1:
            causes.append("BatchNorm, which sees one micro-batch at a time. Use trainer.accumulate=1.")
    if check.reduction != "exact":
        causes.append(
            f"parallel.reduction={check.reduction}, which weights every share alike, whatever its size. Use exact."
        )
    if check.returns_a_mean():
        causes.append(
            "the loss is a mean where a sum is due: it does not grow with the batch. "
            "Return the sum (reduction='sum') and the count of targets."
        )
    elif any(each.kind == "rows" for each in found):
        causes.append(
            "the batch is not divided by samples, so some rows run twice or never; or the task's count is no sum over "
            "samples, as when it counts padding. Check the count; if it is right, please report this."
        )
    elif written := check.written_weights(expected):
        causes.append(
            f"forward writes the weight {written[0]}, and the replicas cannot repeat that as one device would. "
            "Set it before training, or outside forward."
        )
    elif differ(check.on_one_device(pieces=True, change=freeze_norms), check.on_one_device(change=freeze_norms), False):
        remedy = "Give a loss that needs the whole batch as a balanced.WholeBatchLoss: see docs/contrastive.md."
        if isinstance(check.parts.task, WholeBatchLoss):
            remedy = "Move that part from the WholeBatchLoss's forward into its loss."
        causes.append(
            "the model or the loss couples samples (a mean over the batch, in-batch negatives, unmasked padding), "
            f"or depends on the number of calls: on one device too, the shares do not add up to the batch. {remedy}"
        )
    if not causes and all(each.kind == "buffer" for each in found):
        causes.append("a buffer that forward updates from the data. Only the largest share's update is kept.")
    if not causes and setup.graphs:
        causes.append("Python branching under a CUDA graph, which a replay skips. Use parallel.graphs=false.")
    return causes or ["none found. If the devices differ in kind, their kernels may; otherwise please report it."]
