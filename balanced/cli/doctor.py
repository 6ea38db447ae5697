"""`balanced doctor`: devices, versions, and whether the links between devices work."""

import argparse
import platform
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from itertools import permutations
from pathlib import Path

import torch
import torch.distributed as dist

from balanced.comm.world import World
from balanced.core.devices import emulated_bf16, hardware_name, is_virtual, require_kernels, resolve_devices
from balanced.launch import link_test
from balanced.launch.process_group import run_in_ranks
from balanced.launch.spawn import Fail
from balanced.launch.watchdog import watched
from balanced.memory.budget import available
from balanced.utils.errors import SettingError
from balanced.utils.units import format_bytes

_SIZE = 2**23  # elements


def _versions() -> str:
    found = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    if torch.version.cuda:
        found += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}"]
    if dist.is_nccl_available():
        found.append("NCCL " + ".".join(map(str, torch.cuda.nccl.version())))
    for name in "hydra-core", "tensorboard":
        found.append(f"{name} {next((d.version for d in metadata.distributions(name=name)), 'not installed')}")
    return ", ".join(found)


def _all_reduce(devices: list[torch.device], timeout: float, stacks: Path, world: World, fail: Fail) -> str:
    device = devices[world.rank]
    with watched(timeout, world, str(device), stacks, fail):
        speed = link_test.all_reduce_speed(device, world, _SIZE)
        return f"all-reduce over {world.size} ranks ({dist.get_backend()}): values right, {speed / 1e9:.2f} GB/s"


def main(arguments: Sequence[str]) -> int:
    """Run `balanced doctor`."""
    parser = argparse.ArgumentParser("balanced doctor", description=__doc__.partition(": ")[2])
    parser.add_argument("--devices", help="such as 0,1 or cuda:0,cpu; by default those that a run would use")
    parser.add_argument(
        "--timeout", type=float, default=link_test.PATIENCE_S, help="seconds that one transfer may take"
    )
    options = parser.parse_args(arguments)
    if not options.timeout > 0:
        raise SettingError(f"--timeout={options.timeout:g} is not valid: use seconds above 0.")
    devices = resolve_devices(options.devices and options.devices.strip("[]").replace(" ", "").split(","), "--devices")
    hardware, stacks = list(dict.fromkeys(devices)), Path(tempfile.gettempdir(), f"balanced-doctor-{time.time_ns()}")

    print(_versions())
    for i, device in enumerate(devices):
        print(f"device {i}: {device}, {hardware_name(device)}, {format_bytes(available(device))} free")
        require_kernels(device)
    if warning := emulated_bf16(devices, "trainer.precision"):
        print(warning)
    if is_virtual(devices):
        print("These devices are virtual: the figures below say nothing of links between separate GPUs.")
    with watched(options.timeout, World(), "The machine", stacks, partial(print, "Error:", file=sys.stderr)):
        for source, target in list(permutations(hardware, 2)) or [(hardware[0], hardware[0])]:
            route = ""
            if source != target and source.type == target.type == "cuda":
                route = ", peer to peer" if torch.cuda.can_device_access_peer(source, target) else ", through the host"
            speed = link_test.copy_speed(source, target, _SIZE)
            print(f"copy {source} to {target}{route}: values right, {speed / 1e9:.2f} GB/s", flush=True)
    if len(devices) > 1:
        print(run_in_ranks(partial(_all_reduce, devices, options.timeout, stacks), devices))
    print("No fault found.")
    return 0
