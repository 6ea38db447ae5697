"""Running as a worker of torchrun, on one machine or several."""

import os
import time
import uuid
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from balanced.comm.world import World
from balanced.core.devices import resolve_devices
from balanced.utils.errors import SettingError


def is_worker() -> bool:
    """Whether torchrun started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ and "RANK" in os.environ


def own_device(spec: Any) -> tuple[torch.device, bool]:
    """This worker's device, and whether it shares it. `spec` is `parallel.devices`, which lists one machine's."""
    total, count = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    devices = resolve_devices(count if spec in ("auto", total) else spec, "parallel.devices")
    if len(devices) not in (total, count):
        raise SettingError(
            f"parallel.devices={spec} names {len(devices)} devices, but torchrun started {count} workers on this "
            "machine: list one for each, or leave it at auto."
        )
    device = devices[int(os.environ["RANK" if len(devices) == total else "LOCAL_RANK"])]  # a list may span machines
    return device, devices.count(device) > 1


def fresh_store() -> tuple[Any, int, int]:
    """The store, rank and world size. Keys get a new prefix, as a restart finds those of the last attempt."""
    store, rank, size = next(dist.rendezvous("env://"))
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"balanced/hello/{rank}", token)
        token = store.get(f"balanced/reply/{token}").decode()
        store.set(f"balanced/{token}/joined/{rank}", "")
    else:
        for other in range(1, size):
            while not store.check([f"balanced/{token}/joined/{other}"]):
                store.set(f"balanced/reply/{store.get(f'balanced/hello/{other}').decode()}", token)
                time.sleep(0.02)
    return dist.PrefixStore(f"balanced/{token}", store), rank, size


def gather_devices(
    store: Any, rank: int, size: int, own: torch.device, shared: bool
) -> tuple[list[torch.device], bool]:
    """Every rank's device, and whether any is shared, before there is a process group."""
    store.set(f"device/{rank}", f"{own} {shared:d}")
    answers = [store.get(f"device/{other}").decode().split() for other in range(size)]
    return [torch.device(name) for name, _ in answers], any(flag == "1" for _, flag in answers)


def _folder_record() -> Path | None:
    """A file that outlives this worker. The error file is LOGS/attempt_N/RANK/error.json, and LOGS is the agent's."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return error_file.parents[2] / f"balanced_folder_{error_file.parent.name}" if error_file.suffix == ".json" else None


def earlier_folder() -> str | None:
    """The run's folder, if torchrun has restarted this worker."""
    record = _folder_record()
    return record.read_text() if record and record.exists() else None


def common_folder(world: World, proposed: Path) -> tuple[Path, bool]:
    """The one folder of all ranks, and whether an earlier attempt of this launch began it."""
    earlier = next((folder for folder in world.gather(earlier_folder()) if folder), None)
    return Path(earlier or world.gather(str(proposed))[0]), earlier is not None


def remember_folder(folder: Path) -> None:
    """Record the run's folder for `earlier_folder`."""
    if record := _folder_record():
        record.write_text(str(folder))
