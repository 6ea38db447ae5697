"""Testing on a few rows that a loss is a sum over samples, which every split of a batch relies on."""

import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, combinations
from typing import Any

import torch
from torch import Tensor, nn

from balanced.checks.rollback import Rollback
from balanced.core.batch import Samples, take, unmark
from balanced.core.collation import has_rows
from balanced.core.devices import current_gpu
from balanced.core.metrics import LossFn, score
from balanced.data_parallel.returned_losses import coupling_losses, may_couple
from balanced.optim.update import Update
from balanced.replication.sync_batchnorm.layers import norm_layers, scripted_norm
from balanced.utils import pytree, torch_internals
from balanced.utils.errors import RunError, first_line
from balanced.utils.heartbeat import heartbeat
from balanced.whole_batch.loss import WholeBatchLoss

TASK = "the check before the first step"  # for the watchdog
ROWS = 8  # of a batch, at most
_SEEDS = 6  # a gap that is about the same under all of them is no chance
_ROUNDING = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}  # in a loss
_TF32_ROUNDING = 1e-3
_SAMPLING = 2e-2  # a loss that samples its terms, as a detector's does, is only this exact
_MOST_DRAWS = 10_000  # replaced in one pass, so that a loop that draws until it succeeds still ends
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
MEAN_LOSS = (
    "The loss is a mean where a sum is due: the loss or its count does not grow with the batch, so samples "
    "get the wrong weight. Return the summed loss (reduction='sum') and the count of its targets."
)
_FORWARD_COUPLES = (
    "The forward of the WholeBatchLoss couples samples: its features for one depend on the others in the shard, so "
    "training will differ from one pass over the batch. Move that part into its loss."
)
Rows = tuple[int, ...]


class DtypesSeen(torch_internals.TorchDispatchMode):
    """Notes the floating-point dtypes that ops return: a model may cast to lower precision than its weights have."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self.differentiated: set[torch.dtype] = set()  # those of them that a gradient passes through

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.dtype in _ROUNDING:
            self.dtypes.add(result.dtype)
            if any(isinstance(each, Tensor) and each.requires_grad for each in args):
                self.differentiated.add(result.dtype)
        return result


class _WithoutNoise(DtypesSeen):
    """Turns off dropout in all its forms and Gaussian noise, and refuses collectives, as one rank runs alone."""

    draws, samples = 0, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RunError("the model or the loss communicates between ranks")
        if torch.Tag.nondeterministic_seeded not in func.tags or self.draws > _MOST_DRAWS:
            return super().__torch_dispatch__(func, types, args, kwargs)
        self.draws += 1
        named, aten = torch_internals.named_arguments(func, args, kwargs or {}), torch.ops.aten
        self.samples |= func.overloadpacket in (aten.randperm, aten.multinomial)
        rates = ("p",) if func is aten.native_dropout.default else ("dropout", "dropout_p")
        values = [0.0 if name in rates else value for name, value in named.items()]
        options = dict(zip(list(named)[len(args) :], values[len(args) :], strict=True))
        result = super().__torch_dispatch__(func, types, values[: len(args)], options)
        if func in (aten.bernoulli_.float, aten.bernoulli.p) and result.is_floating_point():
            return result.fill_(named.get("p", 0.5))  # the mask's mean, by which dropout then divides
        if func.overloadpacket is aten.rand and result.numel() == 1:
            return result.fill_(0.75)  # LayerDrop keeps a layer if its draw is above the rate
        return result.fill_(0.5) if func.overloadpacket in (aten.randn, aten.randn_like) else result


def disable_dropout(model: nn.Module) -> bool:
    """Set the dropout rates to 0, also those that attention and recurrent layers keep. True if any was above."""
    rates: list[tuple[nn.Module, str]] = [(m, "p") for m in model.modules() if isinstance(m, _DROPOUTS)]
    rates += [(m, k) for m in model.modules() for k, v in vars(m).items() if "dropout" in k and isinstance(v, float)]
    active = [(module, key) for module, key in rates if getattr(module, key)]
    for module, key in active:
        setattr(module, key, 0.0)
    return bool(active)


def _set_per_sample(module: nn.Module) -> None:
    """Keep training mode, in which a detector returns its losses, but give BatchNorm fixed statistics."""
    for layer in norm_layers(list(module.modules())):
        layer.training = False
        vars(layer)["train"] = lambda mode=True: None  # a detector's task calls the model's
        if layer.running_mean is None:
            like = next(module.parameters()) if layer.weight is None else layer.weight
            layer.running_mean, layer.running_var = (like.new_full([layer.num_features], x) for x in (0, 1))
    disable_dropout(module)  # or cuDNN's RNN would keep a dropout state that this pass seeded


@dataclass(frozen=True)
class _Identity:
    """Two lists of batches that hold the same rows, so that a sum over samples is the same for both."""

    large: list[Rows]
    small: list[Rows]


class Passes:
    """Forward passes on chosen rows of a batch, each from the same state of the model."""

    def __init__(self, module: nn.Module, loss_fn: LossFn, batch: Any, size: int, dim: int) -> None:
        self._module, self._loss_fn, self._batch, self._size, self._dim = module, loss_fn, batch, size, dim
        self.device = next(module.parameters()).device
        self.autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._mode = _WithoutNoise()
        self._results: dict[tuple[Rows, int, bool], dict[str, float]] = {}

    def state(self) -> Rollback:
        return Rollback([*self._module.modules(), self._loss_fn], self.device)

    @cached_property
    def _start(self) -> Rollback:
        return self.state()

    def batch(self, rows: Rows, seed: int = 0) -> Any:
        if isinstance(self._batch, Samples):  # a collate function may draw, as for a masked language model
            return self._batch.collate(rows, seed)
        return take(self._batch, rows, self._size, self._dim)

    def run(self, rows: Rows, seed: int = 0, outputs: bool = False) -> dict[str, float]:
        """The loss and its count. With `outputs`, also a sum over the rows of each tensor that the model returned."""
        heartbeat.beat(TASK)
        batch, returned = pytree.map_tensors(lambda t: t.to(self.device, copy=True), self.batch(rows, seed)), []
        if outputs:
            self._module.register_forward_hook(lambda model, inputs, output: returned.extend(pytree.tensors(output)))
        self._mode.draws = 0
        with self._mode, self.autocast(), torch.enable_grad():
            sums = score(self._loss_fn(self._module, batch))[1].read()
        return {"loss": sums["loss"], "count": sums["count"]} | {
            f"output {i}": float(output.detach().double().nan_to_num(0, 0, 0).square().log1p().sum())
            for i, output in enumerate(returned)
            if output.is_floating_point() and output.shape[:1] == (len(rows),)
        }

    def _result(self, rows: Rows, seed: int, key: str) -> float:
        outputs = key.startswith("output")
        if (rows, seed, outputs) not in self._results:
            with self._start.trial(seed):
                self._results[rows, seed, outputs] = self.run(rows, seed, outputs)
        return self._results[rows, seed, outputs].get(key, math.nan)

    def outputs(self, rows: Rows) -> list[str]:
        self._result(rows, 0, "output")
        return [key for key in self._results[rows, 0, True] if key.startswith("output")]

    def known_coupling(self, rows: Rows) -> str | None:
        """The message for a library's loss that couples samples, if the loss of `rows` depends on one."""
        if not (suspects := list(filter(may_couple, self._module.modules()))):
            return None
        calls: list[list[tuple[Tensor, str]]] = []
        with self._start.trial(0), self.autocast(), torch.enable_grad():
            for each in suspects:
                each.register_forward_hook(lambda inner, _, output: calls.append(coupling_losses(inner, output)))
            batch = pytree.map_tensors(lambda t: t.to(self.device, copy=True), self.batch(rows))
            with self._mode:
                loss = score(self._loss_fn(self._module, batch))[0]
        if len(calls) >= len(rows) * len(suspects) or not loss.requires_grad:  # a call for each sample is sound
            return None
        for part, message in chain.from_iterable(calls):
            if torch.autograd.grad(loss, part, retain_graph=True, materialize_grads=True)[0].any():
                return message
        return None

    @property
    def _tolerance(self) -> float:
        tf32 = self.device.type != "cpu" and torch.float32 in self._mode.dtypes
        return max(
            *map(_ROUNDING.__getitem__, self._mode.dtypes), _TF32_ROUNDING * tf32, _SAMPLING * self._mode.samples
        )

    def gap(self, identity: _Identity, key: str) -> float:
        """By what fraction `key` is larger in the large batches. It is 0 if rounding or chance may explain it."""
        gaps: list[float] = []
        for seed in range(_SEEDS):
            large, small = ([self._result(r, seed, key) for r in side] for side in (identity.large, identity.small))
            scale = max(sum(map(abs, large)), sum(map(abs, small)), 1e-3)  # a loss near 0 is mostly rounding
            gaps.append((sum(large) - sum(small)) / scale)
            if not (abs(gaps[-1]) > self._tolerance and abs(gaps[-1] / gaps[0] - 1) < 1 / 3):
                return 0.0
        mean, varies = sum(gaps) / len(gaps), max(gaps) - min(gaps) > self._tolerance
        return 0.0 if varies and abs(mean) < _SAMPLING else mean * math.copysign(1, sum(small))


def _least_alike(samples: Sequence[list[Tensor]]) -> Iterator[Rows]:
    """Disjoint pairs of samples. A loss that divides by their boxes or tokens shows it only where those differ."""
    sizes = [
        [(t.shape, t.dtype == torch.long and not t.is_sparse and int((t > 0).sum())) for t in sample]
        for sample in samples
    ]
    pairs = sorted(combinations(range(len(sizes)), 2), key=lambda p: -sum(map(operator.ne, sizes[p[0]], sizes[p[1]])))
    while pairs:
        yield (first := pairs[0])
        pairs = [pair for pair in pairs if not set(pair) & set(first)]


def _identities(samples: Sequence[list[Tensor]], most: int) -> list[_Identity]:
    """The first two use batches of the same two samples, which any padding to the longest sample treats alike."""
    shapes = [[t.shape for t in sample] for sample in samples]
    (a, b), *others = _least_alike(samples)
    found = [_Identity([(a, a, b), (a, b, b)], [(a, b)] * 3)]
    for c, d in others[:1]:
        found.append(_Identity([(c, c, c, d), (c, d, d, d)], [(c, d)] * 4))
    alike = tuple(i for i, shape in enumerate(shapes) if shape == shapes[0])[: max(most, 4)]
    if len(alike) >= 4:
        found.append(_Identity([alike], [alike[:2], alike[2:]]))
    return found


def _fault(passes: Passes, identities: list[_Identity], split: bool, gathered: bool) -> str | None:
    doubled = _Identity([identities[0].small[0] * 2], [identities[0].small[0]] * 2)
    fixed_count = passes.gap(doubled, "count") < -0.4
    halved = -0.6 < passes.gap(doubled, "loss") < -0.3
    if (halved and not fixed_count) or (fixed_count and split and not gathered):
        return MEAN_LOSS
    if split and gathered:
        if any(passes.gap(each, key) for each in identities for key in passes.outputs(each.small[0])):
            return (
                "The model couples samples: its output for one depends on the others in the batch, and each device "
                "sees only its share, so training will differ from one device. Move that part into the loss."
            )
    elif split and (known := passes.known_coupling(identities[0].small[0])):
        return known
    elif split and (gap := next(filter(None, (passes.gap(each, "loss") for each in identities)), 0)):
        return (
            f"The loss or the model couples samples: the losses of a batch's parts miss the whole batch's by "
            f"{abs(gap):.2%}, so training will differ from one pass over the batch. Usual causes are in-batch "
            "negatives, a statistic of the batch, a mean over tokens times the rows, and a penalty added once per "
            "call. Give a loss that needs the whole batch as a balanced.WholeBatchLoss: see docs/contrastive.md."
        )
    return None


def _feature_sums(task: WholeBatchLoss, model: nn.Module, shard: Any) -> tuple[Tensor, int]:
    """A loss that is a sum over samples if each row of the features is its own sample's."""
    tensors = [t.detach().abs().double().nan_to_num(0, 0, 0) for t in pytree.tensors(task.forward(model, shard))]
    return torch.stack([tensor.log1p().sum() for tensor in tensors]).sum(), 1


def _unmarked(calls: list[Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """A forward pre-hook that strips `along` and `whole`, which a task that expects the wrapper may use."""
    calls.append((args, kwargs))
    return unmark((args, kwargs))


@contextmanager
def traceless(device: torch.device) -> Iterator[None]:
    """Nothing is compiled or warned of, and a GPU's peak is not left higher."""
    torch_internals.load_compiler()
    gpu = device.type == "cuda"
    peak = torch.cuda.max_memory_allocated(device) if gpu else 0
    try:
        with warnings.catch_warnings(), torch.compiler.set_stance("force_eager"), current_gpu(device):
            warnings.simplefilter("ignore")
            yield
    finally:
        heartbeat.beat(None)
        if gpu and torch.cuda.max_memory_allocated(device) > peak:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(device)


def find_fault(
    module: nn.Module,
    loss_fn: LossFn,
    batch: Any,
    size: int,
    micro_batches: Sequence[Sequence[int]],
    update: Update,
    *,
    gathered: bool = False,
    dim: int = 0,
) -> str | None:
    """Why a split will not train as one device does, or None. It runs `module` in place and leaves it as it was.

    `micro_batches` has each device's rows in those of a full batch. With `gathered` the loss sees all devices'
    outputs at once. Whatever keeps the test from running is raised as a `RunError`.
    """
    if size < 2:
        raise RunError("The check of the loss needs a batch of at least two rows.")
    whole = loss_fn if isinstance(loss_fn, WholeBatchLoss) else None  # whose `loss` may be anything
    loss_fn, gathered = (partial(_feature_sums, whole), False) if whole else (loss_fn, gathered)
    passes, shares = Passes(module, loss_fn, batch, size, dim), [n for micro in micro_batches for n in micro if n]
    split = len(shares) > 1 and not scripted_norm(module)  # which couples, and has a warning of its own
    with traceless(passes.device):
        try:
            with passes.state().trial(0):
                samples = [pytree.tensors(passes.batch((i,))) for i in range(min(size, ROWS))]
                identities, calls = _identities(samples, max(shares)), list[Any]()
                first = identities[0].large[0]
                _set_per_sample(module)
                if gathered and split:
                    module.register_forward_pre_hook(partial(_unmarked, calls), with_kwargs=True, prepend=True)
                # The first pass stays in effect for the others: a layer may initialise itself from its first batch.
                try:
                    passes.run(first)  # without autocast, whose rounding would hide small gaps
                except RuntimeError:
                    passes.autocast = partial(update.autocast, passes.device)
                    passes.run(first)
                if whole:
                    return _FORWARD_COUPLES if split and any(passes.gap(x, "loss") for x in identities) else None
                if calls and isinstance(batch, Samples) and unmark(calls[0]) is calls[0]:
                    gathered = has_rows(calls[0], len(first))  # if not, the strategy runs the task on each device
                return _fault(passes, identities, split, gathered and len(micro_batches) == 1)
        except Exception as error:
            reason = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
    raise RunError(f"The check of the loss on a few rows could not run ({reason}).")
