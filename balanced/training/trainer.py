"""The training loop. There is one, and it never asks which strategy it has."""

import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from balanced.base_strategy import Strategy
from balanced.comm.world import World
from balanced.core.metrics import means
from balanced.memory.meters import imbalance
from balanced.optim.update import Update
from balanced.training.build import Parts
from balanced.training.callbacks import weight_average
from balanced.training.callbacks.dispatch import Callbacks
from balanced.training.callbacks.early_stopping import EarlyStopping
from balanced.training.checkpoint import files as checkpoints
from balanced.training.checkpoint.state import Progress, capture
from balanced.training.evaluation import Evaluator
from balanced.training.export import export
from balanced.training.failures import Failures, with_samples
from balanced.training.layout import Layout
from balanced.training.loading.order import seed_step
from balanced.training.metrics import NOT_FINITE, MetricBuffer, PendingSteps
from balanced.training.monitor import Monitor, missing_metric
from balanced.training.throughput import RunMeters, Timestamp
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat
from balanced.utils.run_folder import write_summary
from balanced.utils.seeding import mix

_SAVED = "Step %d is saved. Once the fault is mended, go on with resume=%s"
log = logging.getLogger("balanced")


@dataclass
class Trainer:
    """One rank's part of a run. All ranks go through the same steps, and rank 0 writes."""

    parts: Parts
    layout: Layout
    strategy: Strategy
    scheduler: Any
    update: Update
    meters: RunMeters
    world: World
    folder: Path
    progress: Progress
    monitor: Monitor
    facts: dict[str, Any] = field(default_factory=dict)  # for the summary
    status: str = "interrupted"  # as summary.json has it
    _has_saved: bool = False
    _average: weight_average.WeightAverage | None = None
    _deferred: tuple[PendingSteps, Timestamp] | None = None  # a log entry that is written after the next step

    def __post_init__(self) -> None:
        parts, trainer = self.parts, self.parts.config.trainer
        self._metrics = MetricBuffer(self.progress, self.world, parts.train_batches, parts.task)
        self._failures, self._shared_seed = Failures(self.world), mix(parts.config.seed, "optimizer")
        watch = self.meters.evaluating
        self._evaluator = Evaluator(parts.val_batches, self.strategy, self._failures, trainer.workers, watch)
        self.callbacks = Callbacks(parts, self.strategy, self._failures, self.folder)
        if trainer.ema is not None:
            self._average = weight_average.WeightAverage(self.strategy, trainer.ema, self.meters.meter)
            self.callbacks.add(weight_average.NAME, self._average)
        if trainer.patience:
            stopping = EarlyStopping(Monitor(trainer.monitored, trainer.mode), trainer.patience, self._evaluation_due)
            self.callbacks.add("trainer.patience", stopping)

    def fit(self) -> dict[str, Any]:
        """Train until the end, a callback's stop or a signal. Returns the summary."""
        self._write_summary("interrupted")  # which is true if the process is killed
        try:
            self.callbacks.start(self.progress.step)
            self._write_summary(status := self._train())
            if error := self.callbacks.end_users(self.progress.step):
                self._failures.note(error)
            if failure := self._failures.first():
                raise failure
        except BaseException as error:
            if self.world.size == 1 and isinstance(error, Exception):  # other ranks would not take part
                with suppress(Exception):
                    self._log_deferred()
            with suppress(RunError):  # a full disk must not hide the first error
                self._end_after("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
            raise
        finally:
            self._evaluator.close()
        self.callbacks.end_built_in(self.progress.step)
        return self.summary(status)

    def _train(self) -> str:
        progress = self.progress
        self._try_evaluation()
        if self.at_last_step() or (self._evaluation_due() and progress.evaluated_at < progress.step):
            self._log_evaluate_save()  # the run was stopped in, or just after, an evaluation
        for batch, size in self._batches():
            self._step(batch, size)
            self._log_evaluate_save()
        if self.callbacks.stopped_by and progress.evaluated_at < progress.step and not self.world.stopping:
            self._log_evaluate_save()  # the stop came from `on_log`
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
        if not self.at_last_step() or progress.evaluated_at < progress.step:
            self._save_and_stop()
            return "interrupted"
        heartbeat.beat(None)
        with self._evaluated_weights(), self.strategy.weights.collected():
            if self.world.rank == 0:
                export(self.parts, self.folder)
            self.world.gather(None)  # the others would wait in a collective that the watchdog cannot see
        return "finished"

    def _save_and_stop(self) -> None:
        self._log_deferred()
        with self.meters.off_the_clock():
            self._metrics.add(self._metrics.flush())
            self.meters.scalars()
            self._save(numbered=True)

    def _batches(self) -> Iterator[tuple[Any, int]]:
        """The training batches with their sizes, until the last step, a stop signal or an error on any rank."""
        batches, recovery, failures = self.parts.train_batches, self.strategy.recovery, self._failures
        pin, workers = self.strategy.streams[0].device.type == "cuda", self.parts.config.trainer.workers
        guarded = failures.in_step if self.world.size == 1 else failures.ahead
        heartbeat.beat(f"loading the batch of step {self.progress.step + 1}")
        while not (self.at_last_step() or failures.any):
            splitter = recovery.training
            with closing(batches.loader(self.progress.step, self.world, splitter, workers, pin)) as loader:
                for batch in guarded(loader):
                    if self.world.stopping:
                        return
                    yield batch
                    if failures.any or self.world.stopping or self.callbacks.stopped_by:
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
            samples = self.parts.train_batches.samples_of(progress.step)
            raise with_samples(error, "data.train", samples, self.world) from None
        planned = self.parts.train_batches.total_steps  # a stream may go on beyond its length, and a schedule cannot
        if not isinstance(self.scheduler, ReduceLROnPlateau | None) and progress.step < (planned or math.inf):
            self.scheduler.step()
        progress.step += 1
        self.callbacks.step(progress.step)

    def _save_before_failed_step(self) -> None:
        """Not with several ranks, as the others wait in the step's collectives. A failed save hides no error."""
        try:
            if self.world.size == 1 and self.progress.step and self.strategy.in_passes and self.strategy.abandon_step():
                self._save_and_stop()
                log.info(_SAVED, self.progress.step, self.folder)
        except Exception:  # as after a device-side assertion
            log.debug("The steps before the error could not be saved", exc_info=True)

    def at_last_step(self) -> bool:
        """Whether the data has ended, or a callback has stopped the run."""
        return bool(self.callbacks.stopped_by) or self.parts.train_batches.is_last(self.progress.step)

    def _evaluation_due(self) -> bool:
        """Whether the settings call for one now. A callback's stop brings one more."""
        step, every, batches = self.progress.step, self.parts.config.trainer.eval_every, self.parts.train_batches
        return batches.is_last(step) or (batches.ends_epoch(step) if every is None else step % every == 0)

    def _log_deferred(self) -> None:
        """Write the deferred log entry. It comes a step late, so that the devices have work while the host waits."""
        if self._deferred is not None:
            (pending, stamp), self._deferred = self._deferred, None
            awaited = not pending.reading.arrived()
            self._metrics.add(pending)
            self.meters.reached(stamp, just_now=awaited)
            self.callbacks.log(pending.step, self._metrics.scalars(pending) | self.meters.scalars())
            self.callbacks.call_queued(pending.step)

    def _log_evaluate_save(self) -> None:
        """Log, evaluate and save, as far as each is due. Only the last two leave the devices without work."""
        self._log_deferred()
        progress, trainer = self.progress, self.parts.config.trainer
        evaluate, every = self.at_last_step() or self._evaluation_due(), trainer.checkpoint_every
        show = evaluate or progress.step % trainer.log_every == 0
        save = every is not None and progress.step % every == 0
        if not (evaluate or save):
            if show:
                self._deferred = self._metrics.flush(), self.meters.now()
            if self.callbacks.reads_logs:
                self._log_deferred()
            return
        with self.meters.off_the_clock():
            self._metrics.add(pending := self._metrics.flush())
            best, again = False, progress.evaluated_at == progress.step
            if show:
                scalars = self._metrics.scalars(pending)
                if evaluate and self._evaluate():
                    scalars |= {f"val/{name}": mean for name, mean in progress.val.items()}
                    best = self._judge(again)
                    if trainer.patience and self.monitor.best is not None:  # what an early-stopped run is ranked by
                        scalars["monitor/best"] = self.monitor.best
                self.callbacks.log(progress.step, scalars | self.meters.scalars(), again)
            if best and self.callbacks.has_queued:  # they may edit the weights that were evaluated
                self._save(numbered=False, best=True)
                best = False
            self.callbacks.call_queued(progress.step)
            self.callbacks.flush(progress.step)
            if (save := save or self.at_last_step()) or best:
                self._save(numbered=save, best=best)
            self._write_summary("interrupted")

    def _evaluated_weights(self) -> AbstractContextManager[None]:
        return self._average.applied() if self._average else nullcontext()

    def _try_evaluation(self) -> None:
        """Find a wrong `metrics` or `trainer.monitor` now, and not after the first epoch."""
        parts, name = self.parts, self.monitor.name
        wanted = parts.config.trainer.check and (parts.metrics.names or name != "loss")
        if wanted and not self.progress.step and not self._failures.any:
            names = self._evaluator.try_first_batch(parts.task, parts.metrics)
            if names and name.partition("/")[0] not in parts.metrics.names:
                self._has_monitored([*names, *parts.metrics.names])
            elif names and not name.rpartition("/")[2].isdecimal():  # a class may be missing from this batch
                figures = self.world.gather(parts.metrics.figure_names() if self.world.rank == 0 else None)[0]
                self._has_monitored([*names, *(figures or [name])])

    def _has_monitored(self, names: list[str]) -> bool:
        needed = isinstance(self.scheduler, ReduceLROnPlateau) or bool(self.parts.config.trainer.patience)
        if error := missing_metric(self.monitor, names, needed):
            self._failures.note(error)
        return not self._failures.agree()

    def _evaluate(self) -> bool:
        """Run the validation set into `progress`. False if a signal or an error cut it short."""
        parts, progress = self.parts, self.progress
        if self._failures.any:
            return False
        with self._evaluated_weights():
            found = self._evaluator.run(parts.task, parts.metrics, f"after step {progress.step}")
        if found is None or not self._has_monitored(list(found.metrics)):
            return False
        regular = progress.evaluated_at < progress.step and self._evaluation_due()
        if regular and isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(found.metrics[self.monitor.name])
        progress.val, progress.val_samples, progress.evaluated_at = found.metrics, found.samples, progress.step
        return True

    def _judge(self, again: bool) -> bool:
        """Show an evaluation to the callbacks, unless they saw it before a resume. True if it is the best so far."""
        progress = self.progress
        if not again:
            self.callbacks.evaluation(progress.step, progress.val)
        if best := self.monitor.update(progress.step, progress.val):
            progress.best_loss = progress.val.get("loss")
        return best

    def _save(self, numbered: bool, best: bool = False) -> None:
        heartbeat.beat(None)
        progress, splitter = self.progress, self.strategy.recovery.training
        progress.accumulate, progress.fitted = splitter.accumulate, splitter.fitted
        progress.recomputing = sorted(self.strategy.recomputation.devices)
        progress.room = list(self.strategy.state_split) if self.strategy.state_split else None
        progress.peaks, progress.samples_per_s = self.meters.peaks, self._speed()
        self.callbacks.flush(progress.step)
        with self.strategy.weights.collected(self._average.tensors() if self._average else None):
            self._write_checkpoint(numbered, best)

    def _write_checkpoint(self, numbered: bool, best: bool) -> None:
        progress = self.progress
        state = capture(self.parts, self.strategy.optimizer, self.scheduler, self.update, progress)
        for name, _ in self.parts.model.named_parameters():
            if name in state["model"] and not state["model"][name].isfinite().all():
                last = f"step {progress.step}, on data.train's {self.parts.train_batches.samples_of(progress.step - 1)}"
                raise RunError(f"The weights of {name} are not finite after {last}. {NOT_FINITE}")
        if self.world.rank == 0:
            state["callbacks"] = self.callbacks.state_dict()
            keep = self.parts.config.trainer.keep_checkpoints
            path = checkpoints.write(self.folder, state, numbered=numbered, best=best, keep=keep)
            if not self._has_saved and (why := checkpoints.refusal(path)):
                log.warning("%s", why)  # now, and not on the day that it is needed
            self._has_saved = True

    def _speed(self) -> float | None:
        return self.meters.speed() if self.meters.steady else self.progress.samples_per_s or self.meters.speed()

    def summary(self, status: str) -> dict[str, Any]:
        """The contents of summary.json."""
        progress, layout, peaks = self.progress, self.layout, self.meters.peaks
        return {
            "status": status,
            "strategy": layout.strategy,
            "devices": [str(device) for device in layout.devices],
            "virtual": layout.virtual,
            "split": layout.split,
            "accumulate": self.strategy.recovery.training.accumulate,
            "recomputing": sorted(self.strategy.recomputation.devices),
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
            "monitor": self.monitor.name,
            "monitor_mode": self.monitor.mode,
            "monitor_best": self.monitor.best,
            "monitor_best_step": self.monitor.best_step,
            "stopped_by": self.callbacks.stopped_by,
            **({"picked": {"reason": layout.reason, "limits": layout.limits}} if layout.reason else {}),
            **({"predicted_bytes": layout.predicted} if layout.predicted else {}),
            **({"skipped_steps": self.update.skipped} if self.update.precision == "fp16" else {}),
            **self.facts,
        }

    def _write_summary(self, status: str) -> None:
        self.status = status
        if self.world.rank == 0:
            write_summary(self.folder, self.summary(status))

    def _end_after(self, status: str) -> None:
        """End the callbacks after an error, without the other ranks."""
        heartbeat.beat(None)
        try:
            self._write_summary(status)
        finally:
            if error := self.callbacks.end_users(self.progress.step, alone=True):
                log.warning("%s", error)
            self.callbacks.end_built_in(self.progress.step)
