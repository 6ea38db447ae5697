"""Calling a run's callbacks, and carrying what they do to every device and rank."""

import logging
import pickle
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

from balanced.base_strategy import Strategy
from balanced.core.devices import current_gpu
from balanced.report.terminal import discard_output
from balanced.training.build import Parts, is_stateful
from balanced.training.callbacks.base import HOOKS, Callback, Run
from balanced.training.callbacks.edits import Edits
from balanced.training.checkpoint.files import plain, storable
from balanced.training.failures import Failures
from balanced.utils.errors import RunError
from balanced.utils.heartbeat import heartbeat
from balanced.utils.run_folder import cannot_write
from balanced.utils.seeding import mix, seed_gpu, seed_host
from balanced.utils.tensors import to_cpu

Call = tuple[str, str, tuple[Any, ...]]  # a callback's name, a hook, and its arguments after `run`
log = logging.getLogger("balanced")


def _failure(name: str, hook: str, step: int, error: BaseException) -> RunError:
    frames = error.__traceback__ and error.__traceback__.tb_next  # from the user's code on
    trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return RunError(f"{name} failed in {hook} at step {step}:\n{trace}")


class Callbacks:
    """The user's callbacks, and after them the built-in ones. Every rank must make the same calls."""

    def __init__(self, parts: Parts, strategy: Strategy, failures: Failures, folder: Path) -> None:
        users = parts.callbacks
        self.stopped_by: str | None = None
        self._parts, self._users, self._strategy = parts, users, strategy
        self._world, self._failures, self._folder = strategy.setup.world, failures, folder
        self._built_in: dict[str, Callback] = {}
        self._having = {hook: [name for name, each in users.items() if hasattr(each, hook)] for hook in HOOKS}
        self._edits, self._weights = Edits(parts.model, parts.task), list(map(id, parts.model.parameters()))
        self._runs = {name: self._new_run() for name in users}
        self._pending: list[Call] = []
        self._resumed: Mapping[str, Any] = {}
        self._logged: dict[int, dict[str, Any]] = defaultdict(dict)  # by step
        self._started: list[str] = []
        self._said_mode = False
        self._make_whole: Callable[[], None] = lambda: None

    def add(self, name: str, callback: Callback) -> None:
        """Add a built-in callback. It edits nothing, and if it stops the run it does so on every rank."""
        self._built_in[name], self._runs[name] = callback, self._new_run()

    @property
    def reads_logs(self) -> bool:
        """Whether a user's callback has `on_log`, and so expects the model of the step that is logged."""
        return bool(self._having["on_log"])

    def start(self, step: int) -> None:
        """`on_start`. In a resume its edits give way to the checkpoint, unless the callback is new."""
        for name, callback in (*self._users.items(), *self._built_in.items()):
            if is_stateful(callback) and name in self._resumed.get("states", {}):
                try:
                    callback.load_state_dict(self._resumed["states"][name])
                except Exception as error:
                    raise _failure(name, "load_state_dict", step, error) from None
        self._call_built_in("on_start", step)
        resumed, self._resumed, model = self._resumed, {}, self._parts.model
        known = [name for name in self._having["on_start"] if name in resumed.get("names", ())]
        weights = to_cpu(model.state_dict(), copy=True) if known else None
        self._started = list(self._users)
        self._call_users([(name, "on_start", ()) for name in known], step)
        if weights is not None:
            model.load_state_dict(weights)
        if known or resumed.get("edits"):
            self._edits.apply(resumed["edits"])
            self._strategy.follow_edits(task_changed=True)
        self._call_users([(name, "on_start", ()) for name in self._having["on_start"] if name not in known], step)
        self._pending = [call for call in resumed.get("pending", ()) if call[0] in self._having[call[1]]]
        self.call_queued(step)

    def step(self, step: int) -> None:
        """`on_step`."""
        self._queue("on_step")
        self.call_queued(step)
        self._call_built_in("on_step", step)

    def evaluation(self, step: int, metrics: Mapping[str, float]) -> None:
        """`on_evaluation`. The users' calls are queued."""
        self._queue("on_evaluation", dict(metrics))
        self._call_built_in("on_evaluation", step, metrics)

    def log(self, step: int, scalars: Mapping[str, float], again: bool = False) -> None:
        """`on_log`, with what `run.log` was given. The users' calls are queued, unless they would be made `again`."""
        self._logged[step] = {**scalars, **{name: float(value) for name, value in self._logged[step].items()}}
        if not again:
            self._queue("on_log", self._logged[step])
        self.flush(step)

    @property
    def has_queued(self) -> bool:
        return bool(self._pending)

    def call_queued(self, step: int) -> None:
        """Make the queued calls. A checkpoint holds any that have not been made, for a resume to make."""
        self._pending = self._call_users(self._pending, step)

    def flush(self, step: int) -> None:
        """Write what was logged up to `step`."""
        for logged_at in sorted(each for each in self._logged if each <= step):
            scalars = {name: float(value) for name, value in self._logged.pop(logged_at).items()}
            self._call_built_in("on_log", logged_at, scalars)

    def end_users(self, step: int, alone: bool = False) -> RunError | None:
        """`on_end` of the users' callbacks, once. `alone`, it waits for no other rank. Returns the first failure."""
        names, self._started = [name for name in self._having["on_end"] if name in self._started], []
        with self._offering_model(alone):
            errors = [error for name in names if (error := self._call_user(name, "on_end", (), step, alone))]
        heartbeat.beat(None)
        self.flush(step)
        return errors[0] if errors else None

    def end_built_in(self, step: int) -> None:
        """`on_end` of the built-in callbacks."""
        self._call_built_in("on_end", step)

    def state_dict(self) -> dict[str, Any]:
        """This rank's callbacks' states, and what they did that the model's state dict lacks."""
        states: dict[str, Any] = {}
        for name, callback in (*self._users.items(), *self._built_in.items()):
            stored = storable if name in self._users else plain  # a weight average is too large to try out
            try:
                states |= {name: stored(to_cpu(callback.state_dict()))} if is_stateful(callback) else {}
            except pickle.UnpicklingError:
                log.warning(
                    "%s.state_dict() holds objects that torch.load(weights_only=True) refuses, so a resume starts that "
                    "callback anew. Return numbers, texts and tensors, in lists and dicts.",
                    name,
                )
            except Exception as error:  # the weights are worth more
                log.warning("%s.state_dict() failed, so a resume starts that callback anew: %r", name, error)
        own = {"names": list(self._users), "edits": self._edits.made(), "pending": self._pending}
        return own | {"states": states, "stopped_by": self.stopped_by}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Keep a checkpoint's state for `start`."""
        self._resumed, self.stopped_by = state, state.get("stopped_by")

    def _new_run(self) -> Run:
        parts, is_main = self._parts, self._world.rank == 0
        return Run(parts.model, parts.task, self._folder, is_main, self._edits.begin, lambda: self._make_whole())

    @contextmanager
    def _offering_model(self, alone: bool = False) -> Iterator[None]:
        """A block in which `run.model` has its whole weights, even where the strategy shards them."""
        before = self._make_whole
        try:
            with self._strategy.weights.on_request(alone) as self._make_whole:
                yield
        finally:
            self._make_whole = before

    def _run_at(self, name: str, step: int) -> Run:
        run, batches = self._runs[name], self._parts.train_batches
        run.step, run.epoch, run.total_steps = step, batches.epoch(step), batches.total_steps
        return run

    def _queue(self, hook: str, *arguments: Any) -> None:
        self._pending += [(name, hook, arguments) for name in self._having[hook]]

    def _call_built_in(self, hook: str, step: int, *arguments: Any) -> None:
        for name, callback in self._built_in.items():
            try:
                getattr(callback, hook)(run := self._run_at(name, step), *arguments)
            except BrokenPipeError:  # Ctrl-C also ends a `tee` that reads our output, and the run has yet to save
                discard_output(sys.stdout)
            except OSError as error:  # a full disk shows here first
                raise cannot_write(f"the logs in {self._folder}", error) from None
            if run.requests.stop:
                self.stopped_by = self.stopped_by or name

    def _call_users(self, calls: list[Call], step: int) -> list[Call]:
        """Make the calls, unless any rank has failed, and agree on their effects. Returns those that are left."""
        if not calls or self._failures.any:
            return calls
        left, error = list(calls), None
        with self._offering_model():
            while left and not (error := self._call_user(*left[0], step)):
                del left[0]
            heartbeat.beat(None)
        names, edits = [name for name, *_ in calls], self._edits.end()
        if error or (edits is not None and (error := self._check_model(names))):
            self._failures.note(error)
        self._failures.agree()
        stops = [self._runs[name].requests.stop for name in self._users]
        touched, edited, *stops = self._world.agree([edits is not None, bool(edits), *stops])
        self.stopped_by = self.stopped_by or next(compress(self._users, stops), None)
        if touched and not self._failures.any:
            if edited and self._world.size > 1:  # rank 0's have the last word, as its weights do
                self._edits.apply(edit for each in self._world.gather(edits or [])[::-1] for edit in each)
            self._strategy.follow_edits(task_changed=edited)
        return left

    def _call_user(
        self, name: str, hook: str, arguments: tuple[Any, ...], step: int, alone: bool = False
    ) -> RunError | None:
        run, seed = self._run_at(name, step), mix(self._parts.config.seed, name, hook, step)
        heartbeat.beat(f"{name}.{hook} at step {step}")
        seed_host(seed)  # alike on every rank, under every strategy and after a resume
        if (device := self._strategy.streams[0].device).type == "cuda":
            seed_gpu(device, seed)
        if run.requests.has_model and not alone:
            self._make_whole()
        if run.requests.may_edit:
            self._edits.begin()
        try:
            with current_gpu(device):
                getattr(self._users[name], hook)(run, *map(dict, arguments))
        except (Exception, SystemExit) as error:
            return _failure(name, hook, step, error)
        finally:
            logged, run.requests.logged = run.requests.logged, []
            for logged_at, tag, value in logged:
                self._logged[logged_at][tag] = value
        return None

    def _check_model(self, names: list[str]) -> RunError | None:
        model, who = self._parts.model, " or ".join(dict.fromkeys(names))
        if list(map(id, model.parameters())) != self._weights:
            return RunError(
                f"{who} added, removed or replaced a parameter, which the optimizer would not train. Change weights in "
                "place, as in weight.copy_(new) under torch.no_grad(), and make new layers where the model is built."
            )
        if not any(weight.requires_grad for weight in model.parameters()):
            return RunError(f"{who} froze every parameter: leave one to train, or call run.stop().")
        if not (model.training or self._said_mode):
            self._said_mode = True
            log.warning("%s left the model in evaluation mode, and it is trained so. If not meant, call train().", who)
        return None
