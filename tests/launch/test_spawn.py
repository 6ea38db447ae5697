"""Deaths of a rank that torch's own launcher misses."""

import os
import signal
import sys
import threading
from functools import partial

import pytest

from balanced.launch.spawn import process_context, run_in_children
from balanced.utils.errors import RunError
from tests.support.processes import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and fork")


def exits_early(rank, fail):
    if rank == 1:
        sys.exit(0)
    threading.Event().wait()


def dies_before_its_worker(release, rank, fail):
    if os.fork() == 0:  # as a loader worker, it holds the rank's pipes open
        try:
            until(release.exists)
        finally:
            release.with_name("gone").touch()
            os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_rank_that_exits_early_with_status_0_ends_the_run():
    with pytest.raises(RunError, match="Rank 1 exited with status 0"):
        run_in_children(exits_early, 2)


def test_without_a_fork_server_a_death_is_seen_while_a_worker_lives_on(tmp_path, monkeypatch):
    process_context()  # it notes the environment that the fork server has
    monkeypatch.setenv("TORCH_ANOTHER_SETTING", "1")
    assert process_context().get_start_method() == "spawn"
    try:
        with pytest.raises(RunError, match="killed by SIGKILL"):
            run_in_children(partial(dies_before_its_worker, tmp_path / "release"), 1)
        assert not (tmp_path / "gone").exists()
    finally:
        (tmp_path / "release").touch()
