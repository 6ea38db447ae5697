"""The peak memory of the fullest of four devices on unchanged language models, beside torch's own engines.

bf16 and AdamW, with texts of 1,024 tokens. With fewer than four GPUs, the devices are virtual and the ranks share one.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from balanced.comm.world import World
from balanced.core.devices import CPU, all_gpus, hardware_name, is_virtual
from balanced.launch.process_group import run_in_ranks
from balanced.launch.spawn import Fail
from balanced.memory.budget import free_parts
from balanced.memory.meters import make_meter
from balanced.training.callbacks.base import Callback, Run
from balanced.training.layout import make_layout
from balanced.training.setup import prepared
from balanced.utils.errors import RunError, SettingError
from benchmarks import foreign
from benchmarks.contestants import fresh
from benchmarks.memory_peers import PEERS, STEPS
from benchmarks.timing import Finished
from benchmarks.workloads import text_model

DEVICES = 4
ROWS = {"smollm_135m": 4, "qwen_500m": 2, "llama_1b": 1}  # of each device
OURS = {
    "balanced": ("parallel=balanced", "parallel.recompute=false"),
    "balanced_recomputing": ("parallel=balanced", "parallel.recompute=true"),
    "fsdp": ("parallel=fsdp", "parallel.recompute=false"),
    "fsdp_recomputing": ("parallel=fsdp", "parallel.recompute=true"),
}
_BALANCED_STEPS = 4  # by then any graph is in use
_MIB = 2**20


@dataclass(frozen=True)
class Job:
    """One model on some devices. With a `limit`, the harness plans its run, and so predicts its peaks."""

    model: str
    rows: int
    tokens: int
    devices: list[torch.device]
    limit: int | None


class Peak(NamedTuple):
    """The bytes of the fullest device."""

    measured: int
    predicted: int | None = None
    remark: str = ""


def blank_model(name: str) -> nn.Module:
    """A model of `foreign` with constant weights, as drawing a billion random ones takes long."""
    with torch.device("meta"):
        model = foreign.model(name)
    model.to_empty(device=CPU).tie_weights()  # type: ignore[operator]
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.fill_(0.01)
    return model


@dataclass
class _StopAt(Callback):
    """Ends a run before it evaluates and saves."""

    step: int

    def on_step(self, run: Run) -> None:
        if run.step == self.step:
            raise Finished


def _ours(label: str, job: Job, world: World) -> Peak:
    settings = ["trainer.precision=bf16", "trainer.check=false", "parallel.recover=false", *OURS[label]]
    settings += [f"parallel.memory_limit={job.limit // _MIB}MiB"] if job.limit else []
    config = text_model(job.model, job.tokens, job.rows * len(job.devices)).config(*settings)
    config = replace(config, model={"_target_": "benchmarks.memory.blank_model", "name": job.model})
    layout, _ = make_layout(config, job.devices)
    with tempfile.TemporaryDirectory() as folder, prepared(config, layout, world, Path(folder)) as run:
        run.callbacks.add("benchmark", _StopAt(STEPS if world.size > 1 else _BALANCED_STEPS))
        with suppress(Finished):
            run.fit()
        run.meters.scalars()
        micro_batches = run.layout.splitter.accumulate
        remark = f"in {micro_batches} micro-batches" * (micro_batches > 1)
        return Peak(max(run.meters.peaks), max(run.layout.predicted or [0]) or None, remark)


def _peer(label: str, job: Job, world: World) -> Peak:
    device = job.devices[world.rank]
    meter = make_meter([device], list, [], allocator=device != CPU)
    with meter.watch():
        ids = foreign.Tokens(job.tokens, job.rows)[0][0].repeat(job.rows, 1).to(device)
        PEERS[label](blank_model(job.model), ids)
    return Peak(max(world.gather(meter.peaks()[0])))


def _in_rank(label: str, job: Job, world: World, _: Fail) -> Peak:
    logging.getLogger("balanced").setLevel(logging.ERROR)
    return (_peer if label in PEERS else _ours)(label, job, world)


def measure(label: str, job: Job) -> Peak:
    """Run one contestant: `balanced` in this process, and the others in a process for each device."""
    if label.startswith("balanced"):
        try:
            return _ours(label, job, World())
        finally:
            fresh(job.devices)
    if label == "DDP" and is_virtual(job.devices):  # four would not fit one GPU, and a rank holds the same alone
        alone: Peak = run_in_ranks(partial(_in_rank, label, job), job.devices[:1])
        return alone._replace(remark="one rank alone")
    peak: Peak = run_in_ranks(partial(_in_rank, label, job), job.devices)
    return peak


def _table(job: Job, labels: Sequence[str]) -> bool:
    """False if a contestant failed. The others still run."""
    print(f"\n{job.model}, {job.rows} rows on each device\n{'':22}{'peak MiB':>10}{'predicted':>20}", flush=True)
    peaks: dict[str, int] = {}
    for label in labels:
        start = time.monotonic()
        try:
            peaks[label], predicted, remark = measure(label, job)
        except (RunError, SettingError, torch.OutOfMemoryError) as error:
            print(f"{label:22}FAILED: {error}", flush=True)
            continue
        plan = f"{predicted / _MIB:,.0f} ({predicted / peaks[label] - 1:+.1%})" if predicted else "-"
        took = f"{time.monotonic() - start:.0f} s"
        print(f"{label:22}{peaks[label] / _MIB:10,.0f}{plan:>20}  {took:>6}  {remark}".rstrip(), flush=True)
    if {"fsdp_recomputing", "FSDP2_tuned"} <= peaks.keys():
        print(f"  peak of fsdp_recomputing over FSDP2_tuned: {peaks['fsdp_recomputing'] / peaks['FSDP2_tuned']:.2f}")
    return len(peaks) == len(labels)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny model on the CPU: shows that it runs")
    parser.add_argument("--models", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--only", nargs="+", choices=[*PEERS, *OURS], default=[*PEERS, *OURS])
    parser.add_argument("--no-plan", action="store_true", help="run without a memory limit, and so predict nothing")
    options = parser.parse_args(arguments)
    if not (gpus := [CPU] if options.quick else all_gpus()):
        parser.error("there is no GPU: use --quick")
    devices = gpus[:DEVICES] if len(gpus) >= DEVICES else gpus[:1] * (2 if options.quick else DEVICES)
    limit = None if options.no_plan else int(0.8 * min(free_parts(devices)))
    logging.getLogger("balanced").setLevel(logging.ERROR)
    kind = "virtual devices" if is_virtual(devices) else "separate GPUs"
    print(f"{len(devices)} {kind} on {hardware_name(devices[0])}, torch {torch.__version__}")
    sizes = [("llama_tiny", 2, 32)] if options.quick else [(name, ROWS[name], 1024) for name in options.models]
    passed = [_table(Job(name, rows, tokens, devices, limit), options.only) for name, rows, tokens in sizes]
    return int(not all(passed))


if __name__ == "__main__":
    raise SystemExit(main())
