"""Who takes part, and how one of them is run."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch

from balanced.comm.world import World
from balanced.core.devices import CPU
from balanced.launch.process_group import run_in_ranks
from balanced.launch.spawn import Fail
from balanced.training.build import Parts, build_parts
from balanced.utils import torch_internals
from benchmarks import peers, product
from benchmarks.links import pcie, pcie_after_backward, threads
from benchmarks.timing import Result, Stopwatch
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Contestant:
    """One way to train: a hand-written `peer` loop, or else the harness with `overrides`."""

    devices: str  # one, all, or ranks: one process for each physical device
    peer: Callable[[Parts, Stopwatch, World], Result] | None = None
    overrides: tuple[str, ...] = ()
    needs_gpu: bool = False
    whole_batch: bool = True  # False where BatchNorm sees shares, so that its loss is not one device's
    links: Callable[[], AbstractContextManager[None]] = threads  # what stands in for them on one card
    slow: bool = False  # a few steps must do


CONTESTANTS = {
    "eager": Contestant("one", peers.eager),
    "single": Contestant("one", overrides=("parallel=single",)),
    "lightning": Contestant("one", peers.lightning),
    "hand_ddp": Contestant("ranks", peers.distributed, whole_batch=False),
    "lightning_ddp": Contestant("ranks", partial(peers.lightning, strategy="ddp"), whole_batch=False),
    "ddp": Contestant("ranks", overrides=("parallel=ddp",)),
    "graph": Contestant("one", peers.graphed, needs_gpu=True),
    "compile": Contestant("one", peers.compiled, needs_gpu=True),
    "DataParallel": Contestant("all", peers.data_parallel, needs_gpu=True, whole_batch=False, slow=True),
    "wrapper": Contestant("all", peers.wrapper, slow=True),
    "wrapper_local": Contestant("all", partial(peers.wrapper, batchnorm="local"), whole_batch=False, slow=True),
    "balanced_no_graphs": Contestant("all", overrides=("parallel.graphs=false",), slow=True),
    "balanced": Contestant("all"),
    "balanced_local": Contestant("all", overrides=("parallel.batchnorm=local",), whole_batch=False),
    "balanced_virtual": Contestant("all", links=nullcontext),
    "balanced_pcie": Contestant("all", links=pcie, needs_gpu=True),
    "balanced_pcie_late": Contestant("all", links=pcie_after_backward, needs_gpu=True),
    "balanced_alone": Contestant("one"),
    "balanced_compiled": Contestant("all", overrides=("trainer.compile=true",), needs_gpu=True),
}


def fresh(devices: list[torch.device]) -> None:
    """Free what the last contestant left on the devices, and reset their peaks."""
    if torch_internals.compiler_loaded():
        torch.compiler.reset()  # its cache keeps a compiled model's weights, which would count as the next one's
    gc.collect()
    torch_internals.clear_blas_workspaces()
    torch.cuda.empty_cache()
    for device in set(devices) - {CPU}:
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(device)


def _run_one(
    contestant: Contestant, workload: Workload, devices: list[torch.device], watch: Stopwatch, world: World, _: Fail
) -> Result:
    precision = "bf16" if devices[0].type == "cuda" else "fp32"
    config = workload.config(f"trainer.precision={precision}", *contestant.overrides)
    watch = replace(watch, devices=devices if world.size == 1 else [devices[world.rank]])
    with contestant.links():
        if contestant.peer is not None:
            return contestant.peer(build_parts(config), watch, world)
        return product.timed(config, devices, watch, world)


def measure(contestant: Contestant, workload: Workload, devices: list[torch.device], watch: Stopwatch) -> Result:
    """Time one contestant on one workload."""
    devices = {"one": devices[:1], "all": devices, "ranks": list(dict.fromkeys(devices))}[contestant.devices]
    fresh(devices)
    run = partial(_run_one, contestant, workload, devices, watch)
    result: Result = run_in_ranks(run, devices) if contestant.devices == "ranks" else run(World(), print)
    return result
