"""A dataset and its collate function: loading a batch or its shards, and naming a bad sample."""

import copy
import logging
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from balanced.checks.rollback import Rollback
from balanced.core.batch import Samples, Span, along, cut, take
from balanced.core.collation import Place, has_rows, is_count, map_at, number_lists, outline, rows_per_sample, scalars
from balanced.core.devices import CPU
from balanced.training.loading.packed import Head, Packed
from balanced.utils import pytree
from balanced.utils.errors import SampleError
from balanced.utils.seeding import mix, own_generators, reseed, seed_host, untouched_randomness

Collate = Callable[[list[Any]], Any]
_TRIALS = 3  # samples of each outline that the collate function is tried on
log = logging.getLogger("balanced")


class Shards(NamedTuple):
    """The collations of some spans of a batch's samples."""

    ready: dict[Span, Any]


class WithLists(NamedTuple):
    """A collation with a row per sample, in which lists of numbers are to be cut along with the tensors."""

    batch: Any
    lists: set[Place]

    def as_samples(self, size: int) -> Samples:
        """The batch as the strategies take it. Its shards are cut from this one collation."""
        marked = map_at(partial(along, 0), self.batch, self.lists)

        def collate(rows: Sequence[int], variant: int) -> Any:
            return (
                cut(marked, slice(rows.start, rows.stop), size) if isinstance(rows, range) else take(marked, rows, size)
            )

        return Samples(size, collate)


@dataclass
class _SourceState:
    """What one process has learnt about a source."""

    generators: list[Any] | None = None
    lists: set[Place] = field(default_factory=set)  # where a collation has a list with a number per sample
    logged: bool = False  # that it is collated shard by shard
    trials: Counter[Any] = field(default_factory=Counter)  # by outline, and by the place of a scalar
    rows: bool = True  # no collation so far was other than a row per sample
    prebatched: bool | None = None  # `__getitems__` returns a batch, not samples
    on_sample: Callable[[int], None] | None = None  # told the index of the sample being read; -1 after the last

    def __reduce__(self) -> Any:
        return _SourceState, ()  # a new process has generators of its own


def listed(indices: Sequence[int]) -> str:
    """Samples by their indices in the dataset, for a message."""
    distinct = sorted(set(indices))
    return f"sample{'s' * (len(distinct) > 1)} {', '.join(map(str, distinct))}"


def sample_error(name: str, indices: Sequence[int], verb: str, error: BaseException) -> SampleError:
    """The error for samples of the dataset `name` that cannot be loaded, or collated."""
    reason = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".:")
    way_out = "or return another sample in its place" if verb == "loaded" else "or give a data.collate that takes it"
    return SampleError(f"{name}: {listed(indices)} cannot be {verb} ({reason}). Mend it, {way_out}.")


class Failure(NamedTuple):
    """A bad sample. It is returned, as a worker would bury an exception in its own traceback."""

    message: str
    traceback: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """With the traceback of the error's cause, if it has one."""
        return cls(str(error), "".join(traceback.format_exception(error.__cause__)) if error.__cause__ else "")

    def error(self) -> SampleError:
        """The error to raise. The traceback goes to the log."""
        if not self.traceback:
            return SampleError(self.message)
        log.debug("%s", self.traceback)
        return SampleError(f"{self.message} The log has the traceback.")


def _copied(sample: Any) -> Any:
    """A collate function may change its samples. A deep copy of a view would copy all the data behind it."""
    return copy.deepcopy(sample, {id(tensor): tensor.clone() for tensor in pytree.tensors(sample)})


def _fails(action: Callable[..., Any], *arguments: Any) -> bool:
    try:
        action(*arguments)
    except (Exception, SystemExit):
        return True
    return False


@dataclass(frozen=True)
class Source:
    """A dataset, and how its samples become a batch."""

    dataset: Any
    collate: Collate
    dtype: torch.dtype
    name: str = "data"
    state: _SourceState = field(default_factory=_SourceState, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def kind(self) -> str:
        """The name of the user's class, for a message."""
        return type(self.dataset.stream if isinstance(self.dataset, Head) else self.dataset).__name__

    def over(self, samples: Packed | None) -> "Source":
        """For a stream, this source with one batch's `samples` as its dataset. What it has learnt is shared."""
        if samples is None:
            return self
        vars(source := copy.copy(self))["dataset"] = samples
        return source

    def batch(self, indices: Sequence[int]) -> Any:
        """The collation of these samples. It may not be cut: `divisible` is for that."""
        return self._join(self._fetch(indices), indices)

    def samples(self, indices: Sequence[int]) -> list[Any]:
        """The dataset's items. One that fails raises a SampleError with its index."""
        samples, on_sample, index = [], self.state.on_sample, 0
        try:
            for index in indices:
                if on_sample:
                    on_sample(index)
                samples.append(self.dataset[index])
        except (Exception, SystemExit) as error:
            raise sample_error(self.name, [index], "loaded", error) from error
        finally:
            if on_sample:
                on_sample(-1)
        return samples

    def join(self, samples: Any) -> Any:
        """Collate `samples`, with floating-point tensors in the model's dtype."""
        return pytree.map_tensors(self._cast, self.collate(samples))

    def divisible(self, indices: Sequence[int], seed: int) -> Any:
        """A batch for `cut` and the strategies. The global random state stays as it is."""
        with untouched_randomness(CPU):
            loaded = self.load(indices, seed, ())
        if isinstance(loaded, WithLists):
            return loaded.as_samples(len(indices))
        return self.deferred(indices, seed, loaded.ready) if isinstance(loaded, Shards) else loaded

    @contextmanager
    def trial(self, indices: Sequence[int], seed: int) -> Iterator[None]:
        """Seed all generators, once these samples have been read, and afterwards put the dataset back as it was."""
        start = Rollback([self])
        try:
            self._draw(indices, seed)
            with Rollback([self]).trial(seed):
                yield
        finally:
            start.restore()

    def load(self, indices: Sequence[int], seed: int, spans: Sequence[Span]) -> Any:
        """The collation of the samples if it has a row for each, or else `Shards` for `spans`."""
        samples = self._draw(indices, seed)
        if self._collates_to_rows(samples, indices):
            self._seed_own(mix(seed, "collate"))
            batch = self._join(samples, indices)
            if self.collate is default_collate and isinstance(samples, list):
                return batch
            lists, size = self.state.lists, len(indices)
            has_lists = not lists or lists <= number_lists(batch, size)
            if has_lists and has_rows(batch, size) and not self._has_count(batch, indices, seed):
                return WithLists(batch, set(lists)) if lists else batch
            self.state.rows, samples = False, self._draw(indices, seed)
        return Shards({span: self._shard(samples, indices, seed, range(*span), copies=False) for span in spans})

    def deferred(self, indices: Sequence[int], seed: int, ready: dict[Span, Any]) -> Samples:
        """A batch that is collated shard by shard. A shard that is not `ready`, as after an OOM, is loaded again."""
        samples = cache(partial(self._draw, indices, seed))

        def collate(positions: Sequence[int], variant: int) -> Any:
            with untouched_randomness(CPU):
                return self._shard(samples(), indices, seed + variant, positions, copies=True)

        return Samples(len(indices), collate, ready)

    def _cast(self, tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and 0 in tensor.stride():
            tensor = tensor.contiguous()  # an expanded tensor cannot be pinned
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def _seed_own(self, seed: int) -> None:
        for number, generator in enumerate(self.state.generators or ()):
            reseed(generator, mix(seed, self.name, number))

    def _draw(self, indices: Sequence[int], seed: int) -> Any:
        """The samples. Their random augmentation depends on `seed`, and so neither on the worker nor on a resume."""
        if self.state.generators is None:
            # At its first read a dataset may make a generator, or draw its split from one as the user seeded it.
            seed_host(seed)
            samples = self._fetch(indices)
            self.state.generators = own_generators(self.dataset, self.collate)
            if not self.state.generators:
                return samples
        seed_host(seed)
        self._seed_own(seed)
        return self._fetch(indices)

    def _fetch(self, indices: Sequence[int]) -> Any:
        if not (many := getattr(self.dataset, "__getitems__", None)):
            return self.samples(indices)
        try:
            return many(list(indices))
        except (Exception, SystemExit) as error:
            bad = next(([index] for index in indices if _fails(many, [index])), indices)
            raise sample_error(self.name, bad, "loaded", error) from error

    def _join(self, samples: Any, indices: Sequence[int]) -> Any:
        try:
            return self.join(samples)
        except (Exception, SystemExit) as error:
            raise sample_error(self.name, self._bad_samples(indices), "collated", error) from error

    def _bad_samples(self, indices: Sequence[int]) -> Sequence[int]:
        """The samples that spoil a collation: those that fail alone, or else beside most others."""

        def fail(*chosen: int) -> bool:
            return _fails(lambda: self.join(self._fetch(chosen)))

        if alone := [index for index in indices if fail(index, index)]:
            return alone
        # A shard may be too small to show what most samples are like.
        known = self.dataset.positions if isinstance(self.dataset, Packed) else range(len(self))
        others = list(dict.fromkeys([*indices[:3], *known[:: len(known) // 4 + 1]]))
        return [i for i in indices if 2 * sum(fail(i, other) for other in others) > len(others)] or indices

    def _is_prebatched(self, samples: Any, indices: Sequence[int]) -> bool:
        if self.state.prebatched is None:
            if not isinstance(samples, Sequence) or len(samples) != len(indices):
                return True
            doubt = hasattr(self.dataset, "__getitems__") and isinstance(samples, list | tuple) and len(samples) < 8
            self.state.prebatched = doubt and len(self._fetch([indices[0]] * 8)) != 8  # as (x, y) for two indices
        return self.state.prebatched

    def _shard(self, samples: Any, indices: Sequence[int], seed: int, positions: Sequence[int], copies: bool) -> Any:
        """The collation of the samples at `positions`, with random numbers of its own."""
        chosen, prebatched = [indices[i] for i in positions], self._is_prebatched(samples, indices)
        seed_host(seed := mix(seed, "collate", positions[0]))
        self._seed_own(seed)
        if prebatched:
            return self.batch(chosen)
        return self._join([_copied(samples[i]) if copies else samples[i] for i in positions], chosen)

    def _collates_to_rows(self, samples: Any, indices: Sequence[int]) -> bool:
        """torch's own collation stacks. Any other is tried on the first samples of each outline."""
        state, is_list = self.state, isinstance(samples, list)
        if not state.rows or (self.collate is default_collate and is_list):
            return state.rows
        for position, kind in enumerate(map(outline, samples) if is_list and len(samples) == len(indices) else [None]):
            if state.trials[kind] < _TRIALS:
                state.trials[kind] += 1
                try:
                    with untouched_randomness(CPU):
                        state.rows = (
                            rows_per_sample(partial(self._copies, samples, indices, position), state.lists) == 1
                        )
                except Exception:  # if a sample is at fault, the collation proper will name it
                    log.debug("%s is collated shard by shard:\n%s", self.name, traceback.format_exc())
                    state.rows = False
                if not state.rows:
                    break
        return state.rows

    def _has_count(self, batch: Any, indices: Sequence[int], seed: int) -> bool:
        """Whether a scalar counts something. The trials miss a count that is random, or 0 for their samples."""
        trials, lists = self.state.trials, self.state.lists
        if not (new := [at for at, value in scalars(batch, lists).items() if value and trials["scalar", at] < _TRIALS]):
            return False
        trials.update(("scalar", at) for at in new)
        with untouched_randomness(CPU):
            samples, rows = self._draw(indices, seed), [*range(len(indices))]
            once, twice = (scalars(self._shard(samples, indices, seed, rows * n, copies=True), lists) for n in (1, 2))
        return any(is_count(once.get(at, 0), twice.get(at, 0)) for at in new)

    def _copies(self, samples: Any, indices: Sequence[int], position: int, count: int, seed: int) -> Any:
        return self._shard(samples, indices, mix(seed, "trial"), [position] * count, copies=True)
