"""What a run would take under each strategy, for `balanced plan`, and the pick of `parallel=auto`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from balanced.comm.world import World
from balanced.engine.cuda_graphs.policy import Verdict
from balanced.memory.budget import available
from balanced.planning.cost_model import CostModel
from balanced.planning.measure import Measurements, ProfileTooLargeError
from balanced.planning.plan import Planner
from balanced.strategies.fsdp.limits import refusal
from balanced.training.build import Parts
from balanced.training.graphs import graphs_mode, replay_verdict, too_short
from balanced.training.layout import Layout
from balanced.training.planning import Batches, longest_batches, make_planner, measure_run
from balanced.training.strategy_setup import make_setup
from balanced.utils.capabilities import STRATEGIES
from balanced.utils.errors import SettingError
from balanced.utils.units import format_bytes

AUTO_AMONG = "balanced", "ddp", "fsdp"


class RuledOutError(SettingError):
    """A strategy is not measured, as it could not run."""


class Pick(NamedTuple):
    """The strategy for a run, and why."""

    strategy: str
    reason: str
    tight: bool = False  # it needs more micro-batches than were asked for, or recomputation

    def __str__(self) -> str:
        return f"parallel=auto picks {self.strategy}: {self.reason}."


class Survey:
    """Measures a run when it is first asked: once with whole weights, and once with sharded ones.

    With `everything` it measures all that any strategy or setting would need. `elsewhere` has the budgets of separate
    GPUs that are not here. Every rank must make the same calls.
    """

    def __init__(
        self, parts: Parts, layout: Layout, world: World, everything: bool = False, elsewhere: list[int] | None = None
    ) -> None:
        self._parts, self._layout, self._world = parts, layout, world
        self._everything, self._elsewhere = everything, elsewhere
        self._setup = make_setup(parts, layout, world)
        self._found: dict[bool, Measurements | RuledOutError] = {}  # by whether the weights are sharded

    @cached_property
    def verdict(self) -> Verdict:
        """Whether the passes can be replayed. It takes passes of the whole model on the host."""
        return replay_verdict(self._parts)

    def _planner(self, layout: Layout) -> Planner:
        on_gpus = self._elsewhere is not None or any(device.type == "cuda" for device in layout.devices)
        wanted = on_gpus and layout.capabilities.honours("graphs") and not too_short(self._parts)
        graphs = wanted and self.verdict.replays and graphs_mode(self._parts)
        return make_planner(self._parts, layout, replace(self._setup, graphs=graphs))

    @cached_property
    def _batches(self) -> Batches:
        return longest_batches(self._parts)

    def cost_model(self, strategy: str) -> CostModel:
        """Raises `RuledOutError` with the reason if there is none."""
        layout, sharded = replace(self._layout, strategy=strategy), STRATEGIES[strategy].shards_weights
        if sharded not in self._found:
            try:
                self._found[sharded] = self._measure(layout)
            except RuledOutError as error:
                self._found[sharded] = RuledOutError(str(error))  # without the frames, which hold tensors
        if isinstance(found := self._found[sharded], RuledOutError):
            raise found
        if self._elsewhere:
            found = replace(found, free=self._elsewhere, free_for_ranks=self._elsewhere, speeds=None)
            layout = replace(layout, virtual=False)
        return self._planner(layout).cost_model(found)

    def _measure(self, layout: Layout) -> Measurements:
        if why := self._cannot_shard() if layout.capabilities.shards_weights else self._cannot_replicate():
            raise RuledOutError(why)
        if self._everything and not layout.capabilities.shards_weights:
            layout = replace(layout, strategy="balanced")  # the others' costs follow from its measurements
        try:
            return measure_run(self._batches, layout, self._planner(layout), self._everything)
        except ProfileTooLargeError:
            raise RuledOutError("a pass of two samples runs out of memory") from None

    def _cannot_shard(self) -> str | None:
        if self._parts.config.trainer.compile:
            return "it cannot honour trainer.compile=true"
        why = next(filter(None, self._world.gather(refusal(self._setup))), None)
        return why and why.rpartition(": ")[0].replace("parallel=fsdp", "it", 1)

    def _cannot_replicate(self) -> str | None:
        size = sum(weight.nbytes * (1 + weight.requires_grad) for weight in self._parts.model.parameters())
        most = max(self._world.gather(max(map(available, self._layout.own_devices(self._world)))))
        if self._layout.limits and not self._everything:
            most = min(most, max(self._layout.limits))
        if size <= most:
            return None
        return f"the weights and their gradients take {format_bytes(size)}, and a device has {format_bytes(most)}"

    def pick(self, among: Sequence[str]) -> Pick:
        """The quickest of these strategies that fits in memory, with BatchNorm's result unchanged if any allows that.

        One process is quickest if it replays CUDA graphs, and a process per device if not. Sharded weights are slowest.
        """
        layout, recomputing = self._layout, self._setup.recomputation.devices
        replays = self.verdict.replays if len(among) == len(AUTO_AMONG) and not self._cannot_replicate() else True
        order = sorted(among, key=lambda n: (STRATEGIES[n].shards_weights, STRATEGIES[n].honours("graphs") != replays))
        objections: dict[str, str] = {}
        fitting: list[Pick] = []
        for name in order:
            try:
                cost_model = self.cost_model(name)
            except SettingError as error:  # or a limit is above what its processes may take
                objections[name] = str(error).partition(": lower")[0]
                continue
            if (plan := cost_model.find(layout.splitter, layout.batch_size, layout.auto)) is None:
                device, peak = cost_model.fullest(layout.splitter, layout.batch_size)
                budget = format_bytes(cost_model.budgets[device])
                objections[name] = f"device {device} would need {format_bytes(peak)}, and has {budget}"
                continue
            tight = plan.accumulate > layout.splitter.accumulate or bool(plan.recomputing - recomputing) or plan.eager
            if plan.eager:
                objections[name] = "CUDA graphs would not fit"
            reason = f"{self._why(objections, len(among))}; the predicted peak is {format_bytes(max(plan.peaks))}"
            if cost_model.settles(plan, layout.splitter) and not plan.eager:
                return Pick(name, reason, tight)
            fitting.append(Pick(name, reason, tight))
            objections.setdefault(name, "more micro-batches would change BatchNorm's result")
        if fitting:
            return fitting[0]
        last = order[-1] if self._can_run(order[-1]) else order[0]
        return Pick(last, f"none is predicted to fit: {_listed(objections)}")

    def _can_run(self, strategy: str) -> bool:
        return not (STRATEGIES[strategy].shards_weights and self._cannot_shard())

    def _why(self, objections: dict[str, str], candidates: int) -> str:
        if objections:
            return _listed(objections)
        if candidates < len(AUTO_AMONG):
            return "torchrun has started a process per device, and the whole model fits each"
        if self.verdict.replays:
            return "the passes can be replayed as CUDA graphs, with which one process keeps all GPUs busy"
        why = self.verdict.reason.removeprefix("as ")
        return f"the passes cannot be replayed as CUDA graphs ({why}), so each device needs a process"


def _listed(objections: dict[str, str]) -> str:
    by_reason = {why: [name for name in objections if objections[name] == why] for why in objections.values()}
    return "; ".join(f"under {' and '.join(names)} {why}" for why, names in by_reason.items())
