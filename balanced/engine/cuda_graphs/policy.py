"""Whether the engine's passes may be replayed, when that is left to it: the verdict, and how long it holds."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from balanced.engine.cuda_graphs.code import Codes, line_naming
from balanced.engine.cuda_graphs.reachable import Reachable
from balanced.engine.cuda_graphs.snapshot import Guard
from balanced.engine.cuda_graphs.watch import PassWatch
from balanced.utils.errors import GraphError

AUTO, DECLARED = "auto", "declared"  # the latter is `auto` for a model and a task that declare `graph_safe`
WAY_OUT = "Train without graphs (parallel.graphs=false, or graphs=False)"
TRIES = 3  # watched passes of one form of input: the first ones may fill a cache
_EAGERLY_WATCHED, _MOST_WATCHED = 16, 64  # forms that are watched when first seen, and in all
_SHORT_LIFE, _SHORT_LIVES = 16, 4  # steps between changes that do not repay a capture, and how many such in a row
_PATIENCE = 64  # steps in a row with no replay
_MASKS_KEPT = (
    "For CUDA graphs, transformers now keeps an attention mask that hides nothing. Attention may then take another "
    "kernel, which rounds differently and draws other dropout masks than in a run without graphs."
)
log = logging.getLogger("balanced")


class Verdict(NamedTuple):
    """Whether passes are replayed as CUDA graphs, and why."""

    replays: bool
    reason: str

    def __str__(self) -> str:
        return f"CUDA graphs: {'yes' if self.replays else 'no'}, {self.reason}."


def declares_graph_safe(*parts: Any) -> bool:
    """Whether all of these declare `graph_safe`. It is not inherited, as a subclass may branch."""
    return all(vars(type(x)).get("graph_safe") or getattr(x, "__dict__", {}).get("graph_safe") for x in parts)


def _torch_settings() -> dict[str, Any]:
    """The global switches by which torch picks kernels."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return {
        "autocast": (torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")),
        "default dtype": torch.get_default_dtype(),
        "choice of deterministic kernels": (torch.are_deterministic_algorithms_enabled(), cudnn.deterministic),
        "float32 precision": (cuda.matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.enabled),  # type: ignore[attr-defined]
        "choice of attention kernels": (
            *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
            *(cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()),
        ),
        "anomaly detection": torch.is_anomaly_enabled(),
    }


class GraphPolicy:
    """Decides which forms of input may be captured, and when graphs are stale or are to be given up.

    With `graphs=True` all may, and a failure is an error. Under `AUTO` a form may once a watched pass of it has shown
    no habit. Under `DECLARED` passes are watched only to learn what they read, and only if something may change that.
    """

    def __init__(self, graphs: bool | str, model: nn.Module, task: Any, left_alone: bool = False) -> None:
        self.enabled, self.strict, self.judges = bool(graphs), graphs is True, graphs == AUTO
        self._watches = self.judges or (graphs == DECLARED and not left_alone)
        self._model, self._task, self.left_alone = model, task, left_alone
        self.verdict = Verdict(True, "unless the first steps show that a replay would differ")
        if not self.judges:
            self.verdict = Verdict(
                self.enabled, "as the model and the task declare graph_safe" if graphs == DECLARED else "as set"
            )
        self.listeners: list[Callable[[Verdict], None]] = []
        self.capture_path = not self.judges  # whether transformers is to take that in eager passes too
        self.writes_to_model = False  # whether a pass may write to a weight or a buffer
        self._codes: Codes = {}
        self._guard: Guard | None = None
        self._settings: dict[str, Any] = {}
        self._cleared: set[Hashable] = set()
        self._seen: set[Hashable] = set()
        self._tries: Counter[Hashable] = Counter()
        self._habit: str | None = None
        self._age = self._short_lives = self._since_replay = 0
        self._announced = not self.judges

    def allows(self, form: Hashable) -> bool:
        """Whether a pass on inputs of this form may be captured or replayed."""
        return self.enabled and (not self._watches or form in self._cleared)

    def begin_step(self) -> bool:
        """Before a training step's passes. False if the graphs so far must be dropped."""
        if self.strict or not self.enabled:
            return True
        self._age, self._since_replay = self._age + 1, self._since_replay + 1
        if self._since_replay > _PATIENCE:
            varies = "the batches' shapes or plain values, or the model's attributes, keep changing"
            self.give_up(f"none was replayed in {_PATIENCE} steps: {self._habit or varies}")
        if self._guard is None or (change := self._change()) is None:
            return True
        self._short_lives = self._short_lives + 1 if self._age <= _SHORT_LIFE else 0
        if self._short_lives >= _SHORT_LIVES:
            self.give_up(f"{change} keeps changing between steps. A buffer of the model may change in place")
        self._tries.clear()
        self._start_again()
        return False

    def _change(self) -> str | None:
        assert self._guard is not None
        if where := self._guard.change():
            return where.path + (f", which {line} may read," if (line := line_naming(self._codes, where.name)) else "")
        now = _torch_settings()
        return next((f"torch's {name}" for name, value in now.items() if value != self._settings[name]), None)

    def _start_again(self) -> None:
        self._guard, self._age = None, 0
        self._cleared.clear()

    def watch(self, form: Hashable, model: nn.Module, device: torch.device, others: Iterable[Any]) -> PassWatch | None:
        """A watch for the next pass of `model`, if its form needs one. `others` are the other replicas."""
        if not self.enabled or self.allows(form) or len(self._cleared) >= _MOST_WATCHED:
            return None
        if form not in self._seen and len(self._seen) >= _EAGERLY_WATCHED:  # it may never come again
            if len(self._seen) < _MOST_WATCHED**2:
                self._seen.add(form)
            return None
        self._seen.add(form)
        return PassWatch(model, self._task, self._codes, device, others)

    def after_passes(self, watches: Sequence[tuple[Hashable, PassWatch]]) -> bool:
        """After a micro-batch whose Python ran. False if the graphs so far must be dropped."""
        for _, watch in watches:
            self._codes |= watch.codes
            self.writes_to_model |= watch.writes_to_model
        holds = not self.judges or self._judge(watches)
        if not self.judges:
            self._cleared.update(form for form, _ in watches)
        # What a declared pass writes is its own affair, and must not be taken for a change from outside.
        if self._cleared and (watches or (not self.judges and self._change())):
            try:
                self._guard = Guard(Reachable({"model": self._model, "task": self._task}, self._codes.values()))
            except Exception as error:  # it may meet any object
                self.give_up(f"the model's state could not be examined ({error!r})")
            self._settings = _torch_settings()
        return holds

    def _judge(self, watches: Sequence[tuple[Hashable, PassWatch]]) -> bool:
        other_path = not self.capture_path and any(w.needs_capture_path and not w.habit for _, w in watches)
        if stale := other_path or any(watch.wrote for _, watch in watches):
            self._start_again()
        for form, watch in watches:
            if watch.clean and not stale:
                self._cleared.add(form)
            elif watch.habit or (self.capture_path and not watch.clean):
                self._habit = watch.objection
                self._tries[form] += 1
                if self._tries[form] >= TRIES:
                    self.give_up(watch.objection)
        if other_path:
            self.capture_path = True
            log.info(_MASKS_KEPT)
        return not stale

    def replayed(self) -> None:
        """Note that a pass was replayed."""
        self._since_replay, self._habit = 0, None

    def in_use(self) -> None:
        """Note that a graph has passed its check."""
        if self.enabled and not self._announced:
            self._announced = True
            self._tell(Verdict(True, "a replay does what the Python would"), logging.INFO)

    def failed(self, why: str) -> None:
        """A capture or a check has failed. That is an error only where graphs were asked for."""
        if self.strict:
            raise GraphError(f"{why[0].upper()}{why[1:]}. {WAY_OUT}.")
        self.give_up(why)

    def give_up(self, why: str) -> None:
        """Run eagerly from now on, and say why."""
        if self.enabled:
            self.enabled, self._guard = False, None
            self._cleared.clear()
            self._tell(Verdict(False, why), logging.WARNING)

    def _tell(self, verdict: Verdict, level: int) -> None:
        self.verdict = verdict
        log.log(level, "%s%s", verdict, "" if verdict.replays else " The passes run eagerly, with the same result.")
        for listener in self.listeners:
            listener(verdict)
