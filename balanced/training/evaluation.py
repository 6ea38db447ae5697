"""A pass over a dataset in evaluation mode: the means of the task's sums, and the whole-set metrics."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import islice
from typing import Any, NamedTuple

from balanced.base_strategy import Strategy
from balanced.core.metrics import NO_LOSS, PendingSums, Sums, add_up
from balanced.training.failures import Failures, with_samples
from balanced.training.loading.batches import BatchSource
from balanced.training.metrics import loss_not_finite, task_means
from balanced.training.whole_set import WholeSetMetrics
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat

Watch = Callable[[Any], AbstractContextManager[Any]]


class Evaluation(NamedTuple):
    """The result of a whole pass."""

    metrics: dict[str, float]
    samples: int


def _check_names(of_task: Collection[str], metrics: WholeSetMetrics) -> None:
    if name := next((name for name in metrics.names if name in of_task), None):
        raise RunError(
            f"metrics.{name} has the name of one of the task's metrics, which val/{name} holds already. "
            f"Choose another, such as metrics.my_{name}."
        )


class Evaluator:
    """Runs one dataset through a strategy. Every rank must make the same calls, and `failures` gets any error."""

    def __init__(
        self,
        batches: BatchSource,
        strategy: Strategy,
        failures: Failures,
        workers: int,
        watch: Watch = lambda batch: nullcontext(),
    ) -> None:
        self.batches, self._strategy, self._failures, self._watch = batches, strategy, failures, watch
        self._world, self._part = strategy.setup.world, batches.source.name
        pin = strategy.streams[0].device.type == "cuda"
        self._loader = batches.loader(0, self._world, strategy.setup.splitter, workers, pin)

    def close(self) -> None:
        """End the loader's workers."""
        self._loader.close()
        self.batches.close()

    def passes(self, activity: str) -> Iterator[tuple[Sums | None, int]]:
        """This rank's sums of each batch, with the whole batch's size, until a signal or an error on any rank."""
        heartbeat.beat(activity)
        for number, (batch, size) in enumerate(self._failures.in_step(self._loader)):
            if self._world.stopping:
                return
            sums = None
            try:
                with self._watch(batch):
                    sums = self._strategy.evaluate(batch, size)
            except (Exception, SystemExit) as error:
                self._failures.note(with_samples(error, self._part, self.batches.samples_of(number), self._world))
            heartbeat.beat(activity)
            yield sums, size

    def outputs(self, sums: Sums | None) -> list[Sequence[Any]]:
        """On rank 0, what each rank's shards of a batch kept. After an error on any rank, nothing."""
        if self._world.size > 1 and self._failures.agree():
            return []
        return self._world.collect(sums.outputs if sums else ())

    def run(self, task: Any, metrics: WholeSetMetrics, when: str) -> Evaluation | None:
        """The whole dataset. None if a signal or an error cut it short. `when` is for messages."""
        if self._world.stopping:
            return None
        parts, samples = self._sum_up(self.passes(f"the evaluation {when}"), metrics)
        if self._failures.any:
            return None
        recovery = self._strategy.recovery
        ranks, counts = zip(*self._world.gather((parts, recovery.evaluation.accumulate)), strict=True)
        recovery.keep(max(counts), training=False)  # a rank may have recovered alone, and only rank 0 has the console
        if not self.batches.is_last(len(parts)):
            return None
        found, batches = {}, [add_up(each) for each in zip(*ranks, strict=True)]
        try:
            self._check_loss(batches, when)
            found = task_means(task, add_up(map(add_up, ranks)))
            _check_names(found, metrics)
            found |= metrics.compute() if self._world.rank == 0 else {}
        except RunError as error:
            self._failures.note(error)
        return None if self._failures.agree() else Evaluation(self._world.gather(found)[0], samples)

    def try_first_batch(self, task: Any, metrics: WholeSetMetrics) -> list[str]:
        """The names of the task's metrics, from one batch, which `metrics` must be able to take too."""
        with closing(passes := self.passes("the check before the first step")):  # type: ignore[type-var]
            parts, _ = self._sum_up(islice(passes, 1), metrics)
        self.close()
        if self._failures.agree():
            return []
        names = [name for rank in self._world.gather(parts) for sums in rank for name in sums]
        # With every sum at 1, none is left out for want of a target in this batch.
        names = list(task_means(task, {name: float(name != NO_LOSS) for name in names})) if names else []
        try:
            _check_names(names, metrics)
            metrics.update()
        except RunError as error:
            self._failures.note(error)
        return [] if self._failures.agree() else names

    def _sum_up(
        self, passes: Iterator[tuple[Sums | None, int]], metrics: WholeSetMetrics
    ) -> tuple[list[dict[str, float]], int]:
        parts, samples = list[Sums | None](), 0
        metrics.reset()
        for sums, size in passes:
            try:
                metrics.add([shard for rank in self.outputs(sums) for shard in rank] if metrics.names else [])
            except RunError as error:
                self._failures.note(error)
            parts.append(sums and Sums(sums.names, sums.values))
            samples += size
        return PendingSums(parts).result(), samples

    def _check_loss(self, batches: list[dict[str, float]], when: str) -> None:
        for number, sums in enumerate(batches):
            if not math.isfinite(loss := sums["loss"]):
                raise loss_not_finite(f"The validation loss is not finite ({loss}) {when}", self.batches, number)
        if not any(sums["count"] or NO_LOSS in sums for sums in batches):
            raise RunError(
                f"{self._part} has no target that counts, so there is no validation loss: check its targets."
            )
