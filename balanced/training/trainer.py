"""The training loop. There is one, and it never asks which strategy it has."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from balanced.base_strategy import Strategy
from balanced.comm.world import World
from balanced.core.metrics import PendingSums, add_up, means
from balanced.core.split import Splitter
from balanced.memory.meters import imbalance
from balanced.optim.update import Update
from balanced.training.build import Parts
from balanced.training.callbacks.base import Callback, call_hook
from balanced.training.checkpoint import files as checkpoints
from balanced.training.checkpoint.state import Progress, capture
from balanced.training.failures import Failures, with_samples
from balanced.training.layout import Layout
from balanced.training.loading.loader import Loader
from balanced.training.loading.order import Order, seed_step
from balanced.training.loading.source import Source
from balanced.training.metrics import NOT_FINITE, MetricBuffer, PendingSteps, loss_not_finite, samples_of
from balanced.training.throughput import RunMeters, Timestamp
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat
from balanced.utils.run_folder import MODEL, write_summary
from balanced.utils.seeding import mix
from balanced.utils.tensors import to_cpu

_SAVED = "Step %d is saved. Once the fault is mended, go on with resume=%s"
log = logging.getLogger("balanced")


@dataclass
class Trainer:
    """One rank's part of a run. All ranks go through the same steps; rank 0 has the callbacks and writes."""

    parts: Parts
    layout: Layout
    strategy: Strategy
    scheduler: Any
    update: Update
    meters: RunMeters
    world: World
    folder: Path
    progress: Progress
    facts: dict[str, Any] = field(default_factory=dict)  # for the summary
    callbacks: Sequence[Callback] = ()
    _has_saved: bool = False
    _deferred: tuple[PendingSteps, Timestamp] | None = None  # a log entry that is written after the next step

    def __post_init__(self) -> None:
        self._metrics = MetricBuffer(self.progress, self.world, self.parts.order)
        self._failures, self._shared_seed = Failures(self.world), mix(self.parts.config.seed, "optimizer")
        self._val_order = order = Order(len(self.parts.val), self.layout.batch_size, self.parts.config.seed, False)
        self._val_loader = self._loader(self.parts.val, order, range(order.steps_per_epoch), self.layout.splitter)

    def fit(self) -> dict[str, Any]:
        """Train until the end or a signal. Returns the summary."""
        self._write_summary("interrupted")  # which is true if the process is killed
        try:
            self._notify(lambda callback: callback.on_start(self))
            status = self._train()
        except BaseException as error:
            if self.world.size == 1 and isinstance(error, Exception):  # other ranks would not take part
                with suppress(Exception):
                    self._log_deferred()
            with suppress(RunError):  # a full disk must not hide the first error
                self._end("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
        finally:
            self._val_loader.close()
        self._end(status)
        return self._summary(status)

    def _train(self) -> str:
        if self._at_last_step() or (self._evaluation_due() and self.progress.evaluated_at < self.progress.step):
            self._log_evaluate_save()  # the run was stopped in, or just after, an evaluation
        for batch, size in self._batches():
            self._step(batch, size)
            self._log_evaluate_save()
        return self._conclude()

    def _conclude(self) -> str:
        """Save what the end of the loop calls for, and return the run's status or raise its error."""
        progress = self.progress
        if failure := self._failures.first():
            if progress.step:
                self._save_and_stop()
                self.world.gather(None)  # the first rank to fail ends the others, so rank 0 must have written
                log.info(_SAVED, progress.step, self.folder)
            raise failure
        if progress.evaluated_at < self.parts.total_steps:
            self._save_and_stop()
            return "interrupted"
        heartbeat.beat(None)
        if self.world.rank == 0:
            checkpoints.save(self.folder / MODEL, to_cpu(self.parts.model.state_dict()))
        return "finished"

    def _save_and_stop(self) -> None:
        self._log_deferred()
        with self.meters.off_the_clock():
            self._metrics.add(self._metrics.flush())
            self.meters.scalars()
            self._save(numbered=True)

    def _batches(self) -> Iterator[tuple[Any, int]]:
        """The training batches with their sizes, until the last step, a stop signal or an error on any rank."""
        parts, recovery, failures = self.parts, self.strategy.recovery, self._failures
        guarded = failures.in_step if self.world.size == 1 else failures.ahead
        heartbeat.beat(f"loading the batch of step {self.progress.step + 1}")
        while (steps := range(self.progress.step, parts.total_steps)) and not failures.any:
            splitter = recovery.training
            with closing(self._loader(parts.train, parts.order, steps, splitter)) as loader:
                for batch in guarded(loader):
                    if self.world.stopping:
                        return
                    yield batch
                    if failures.any or self.world.stopping:
                        return
                    heartbeat.beat(f"loading the batch of step {self.progress.step + 1}")
                    if self.world.size > 1 and recovery.training is not splitter:
                        break  # more micro-batches after an OOM change which rows a rank loads

    def _step(self, batch: Any, size: int) -> None:
        progress, optimizer = self.progress, self.strategy.optimizer
        heartbeat.beat(f"step {progress.step + 1}")
        gpus = {stream.device for stream in self.strategy.streams if stream.cuda is not None}
        seed_step(self.parts.config.seed, progress.step, self.world.rank, gpus)
        lr = optimizer.param_groups[0].get("lr")
        self.world.shared_seed = self._shared_seed + progress.step
        try:
            with self.meters.training(batch, size):
                self._metrics.note(self.strategy.train(batch, size), lr)
        except (Exception, SystemExit) as error:
            if not (self.strategy.in_passes or isinstance(error, SystemExit)):
                raise
            self._save_before_failed_step()
            raise with_samples(error, "data.train", samples_of(self.parts.order, progress.step), self.world) from None
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()
        progress.step += 1
        self._notify(lambda callback: callback.on_step(progress.step))

    def _save_before_failed_step(self) -> None:
        """Not with several ranks, as the others wait in the step's collectives. A failed save hides no error."""
        try:
            if self.world.size == 1 and self.progress.step and self.strategy.in_passes and self.strategy.abandon_step():
                self._save_and_stop()
                log.info(_SAVED, self.progress.step, self.folder)
        except Exception:  # as after a device-side assertion
            log.debug("The steps before the error could not be saved", exc_info=True)

    def _notify(self, hook: Callable[[Callback], None]) -> None:
        call_hook(self.callbacks, hook, self.folder)

    def _at_last_step(self) -> bool:
        return self.progress.step >= self.parts.total_steps

    def _evaluation_due(self) -> bool:
        return self._at_last_step() or self.progress.step % self.parts.order.steps_per_epoch == 0

    def _log_deferred(self) -> None:
        """Write the deferred log entry. It comes a step late, so that the devices have work while the host waits."""
        if self._deferred is not None:
            (pending, stamp), self._deferred = self._deferred, None
            awaited = not pending.reading.arrived()
            self._metrics.add(pending)
            self.meters.reached(stamp, just_now=awaited)
            scalars = self._metrics.scalars(pending) | self.meters.scalars()
            self._notify(lambda callback: callback.on_log(pending.step, scalars))

    def _log_evaluate_save(self) -> None:
        """Log, evaluate and save, as far as each is due. Only the last two leave the devices without work."""
        self._log_deferred()
        progress, trainer = self.progress, self.parts.config.trainer
        evaluate, every = self._evaluation_due(), trainer.checkpoint_every
        show = evaluate or progress.step % trainer.log_every == 0
        save = self._at_last_step() or (every is not None and progress.step % every == 0)
        if not (evaluate or save):
            if show:
                self._deferred = self._metrics.flush(), self.meters.now()
            return
        with self.meters.off_the_clock():
            self._metrics.add(pending := self._metrics.flush())
            best = False
            if show:
                scalars = self._metrics.scalars(pending)
                if evaluate and self._evaluate():
                    scalars |= {f"val/{name}": mean for name, mean in progress.val.items()}
                    best = progress.best_loss is None or progress.val["loss"] < progress.best_loss
                    progress.best_loss = progress.val["loss"] if best else progress.best_loss
                scalars |= self.meters.scalars()
                self._notify(lambda callback: callback.on_log(progress.step, scalars))
            if save or best:
                self._save(numbered=save, best=best)
            self._write_summary("interrupted")

    def _evaluate(self) -> bool:
        """Run the validation set into `progress`. False if a signal or an error cut it short."""
        progress, parts, samples = self.progress, [], 0
        if self.world.stopping:
            return False
        task = f"the evaluation after step {progress.step}"
        heartbeat.beat(task)
        for number, (batch, size) in enumerate(self._failures.in_step(self._val_loader)):
            if self.world.stopping:
                break
            try:
                with self.meters.evaluating(batch):
                    parts.append(self.strategy.evaluate(batch, size))
            except (Exception, SystemExit) as error:
                self._failures.note(with_samples(error, "data.val", samples_of(self._val_order, number), self.world))
            samples += size
            heartbeat.beat(task)
        if self._failures.any:
            return False
        recovery, own = self.strategy.recovery, PendingSums(parts).result()
        ranks, counts = zip(*self.world.gather((own, recovery.evaluation.accumulate)), strict=True)
        recovery.keep(max(counts), training=False)  # a rank may have recovered alone, and only rank 0 has the console
        if samples < len(self.parts.val):
            return False
        val = means(add_up(map(add_up, ranks)))
        if not math.isfinite(val.get("loss", math.nan)):
            self._failures.note(self._no_validation_loss([add_up(each) for each in zip(*ranks, strict=True)]))
            return not self._failures.agree()
        if isinstance(self.scheduler, ReduceLROnPlateau) and progress.evaluated_at < progress.step:
            self.scheduler.step(val["loss"])
        progress.val, progress.val_samples, progress.evaluated_at = val, samples, progress.step
        return True

    def _no_validation_loss(self, batches: list[dict[str, float]]) -> RunError:
        for number, sums in enumerate(batches):
            if not math.isfinite(loss := sums["loss"]):
                what = f"The validation loss is not finite ({loss}) at step {self.progress.step}"
                return loss_not_finite(what, "data.val", self._val_order, number)
        return RunError("data.val has no target that counts, so there is no validation loss: check its targets.")

    def _save(self, numbered: bool, best: bool = False) -> None:
        heartbeat.beat(None)
        progress, splitter = self.progress, self.strategy.recovery.training
        progress.accumulate, progress.fitted = splitter.accumulate, splitter.fitted
        progress.room = list(self.strategy.state_split) if self.strategy.state_split else None
        progress.peaks, progress.samples_per_s = self.meters.peaks, self._speed()
        state = capture(self.parts, self.strategy.optimizer, self.scheduler, self.update, progress)
        for name, _ in self.parts.model.named_parameters():
            if name in state["model"] and not state["model"][name].isfinite().all():
                last = f"step {progress.step}, on data.train's {samples_of(self.parts.order, progress.step - 1)}"
                raise RunError(f"The weights of {name} are not finite after {last}. {NOT_FINITE}")
        if self.world.rank == 0:
            keep = self.parts.config.trainer.keep_checkpoints
            path = checkpoints.write(self.folder, state, numbered=numbered, best=best, keep=keep)
            if not self._has_saved and (why := checkpoints.refusal(path)):
                log.warning("%s", why)  # now, and not on the day that it is needed
            self._has_saved = True

    def _loader(self, source: Source, order: Order, steps: range, splitter: Splitter) -> Loader:
        pin, workers = self.strategy.streams[0].device.type == "cuda", self.parts.config.trainer.workers
        return Loader(source, order, steps, self.world, splitter, workers, pin)

    def _speed(self) -> float | None:
        return self.meters.speed() if self.meters.steady else self.progress.samples_per_s or self.meters.speed()

    def _summary(self, status: str) -> dict[str, Any]:
        progress, layout, peaks = self.progress, self.layout, self.meters.peaks
        return {
            "status": status,
            "strategy": layout.strategy,
            "devices": [str(device) for device in layout.devices],
            "virtual": layout.virtual,
            "split": layout.split,
            "accumulate": self.strategy.recovery.training.accumulate,
            "steps": progress.step,
            "train_loss": means(progress.epoch).get("loss"),
            "val_loss": progress.val.get("loss"),
            "val_accuracy": progress.val.get("accuracy"),
            "val_samples": progress.val_samples,
            "samples_per_s": self._speed(),
            "peak_bytes": peaks or None,
            "memory_source": self.meters.meter.source,
            "imbalance": imbalance(peaks) if peaks else None,
            "val_metrics": progress.val,
            **({"predicted_bytes": layout.predicted} if layout.predicted else {}),
            **({"skipped_steps": self.update.skipped} if self.update.precision == "fp16" else {}),
            **self.facts,
        }

    def _write_summary(self, status: str) -> None:
        if self.world.rank == 0:
            write_summary(self.folder, self._summary(status))

    def _end(self, status: str) -> None:
        heartbeat.beat(None)
        try:
            self._write_summary(status)
        finally:
            self._notify(lambda callback: callback.on_end(self._summary(status)))
