"""Starting and joining ranks where that goes wrong, and as on Windows."""

import multiprocessing
import os
import sys
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from balanced.comm.world import World
from balanced.launch import link_test, process_group, spawn
from balanced.utils.errors import RunError
from tests.support import planted
from tests.support.planted import job


def test_a_rank_that_never_starts_is_named(monkeypatch):
    monkeypatch.setattr(process_group, "_START_UP", timedelta(0))
    monkeypatch.setattr(
        process_group.dist, "init_process_group", lambda *_, **__: pytest.fail("it would wait for days")
    )
    store = torch.distributed.HashStore()
    for rank, late in (0, "1, 2"), (2, "1"):
        with (
            pytest.raises(RunError, match=f"Rank {late} has not started"),
            process_group.joined(store, rank, 3, torch.device("cpu"), nccl=False),
        ):
            pass


def test_an_all_reduce_that_loses_a_rank_is_found(monkeypatch):
    monkeypatch.setattr(link_test.dist, "all_reduce", lambda tensor: None)
    with pytest.raises(RunError, match=r"all-reduce.*arrived wrong"):
        link_test.all_reduce_speed(torch.device("cpu"), World(0, 2), 100)


def test_the_store_works_without_libuv_as_on_windows(monkeypatch):
    monkeypatch.setattr(process_group, "sys", SimpleNamespace(platform="win32"))
    with mock.patch.dict(os.environ):
        host = process_group.host_store()
        process_group.local_store(host.port).set("key", "value")
    assert host.get("key") == b"value" and not host.libuvBackend


class InterruptsItsParent(planted.Net):
    def forward(self, x):
        if self.calls == 3:
            os.kill(multiprocessing.parent_process().pid, 2)
        return super().forward(x)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal")
def test_ctrl_c_saves_a_child_that_terminate_would_kill_as_on_windows(train, monkeypatch):
    monkeypatch.setattr(spawn, "_TERMINATE_KILLS", True)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "terminate", multiprocessing.process.BaseProcess.kill)
    settings = (
        "model._target_=tests.internals.test_launch.InterruptsItsParent",
        "parallel=ddp",
        "parallel.devices=[cpu]",
    )
    run = train(*job(*settings, "trainer.epochs=1000", "trainer.check=false", pause=0.01), ok=False)
    assert (run.status, run.summary["status"]) == (130, "interrupted")
    assert (run.folder / f"checkpoints/step_{run.summary['steps']:08d}.pt").exists()
