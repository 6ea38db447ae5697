"""The process that ends a frozen rank, beside a stand-in that does not import torch."""

import os
import signal
import subprocess
import sys
import time

import pytest

from balanced.launch import freeze_killer
from tests.support.processes import DEADLINE_S

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and process groups")
RANK = f"""
import os, runpy, signal, time
os.setpgrp()
killer = runpy.run_path({freeze_killer.__file__!r})["FreezeKiller"](7)
"""


def start(script):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, "-c", RANK + script], **options)


def ending(rank):
    """Its output closes only once the killer has gone too."""
    try:
        return rank.communicate(timeout=DEADLINE_S)[0], rank.returncode
    finally:
        rank.kill()


def test_a_stopped_rank_is_ended_with_its_stacks():
    output, status = ending(start("killer.expect(0.3); os.kill(os.getpid(), signal.SIGSTOP)"))
    assert status == -signal.SIGVTALRM and "rank 7" in output and 'File "<string>"' in output


def test_a_rank_that_survives_the_first_signal_is_killed():
    script = "signal.signal(signal.SIGVTALRM, signal.SIG_IGN); killer.expect(0.3); time.sleep(100)"
    assert ending(start(script))[1] == -signal.SIGKILL


@pytest.mark.parametrize(("work", "status"), [("pass", 0), ("time.sleep(100)", 1)])
def test_work_that_may_take_any_time_is_left_alone_while_it_uses_the_processor(work, status):
    script = f"killer.expect(0.6, unless_busy=True); end = time.time() + 2\nwhile time.time() < end: {work}"
    assert ending(start(script))[1] == -signal.SIGVTALRM * status


def test_a_signal_to_the_whole_group_spares_the_killer():
    script = "signal.signal(signal.SIGTERM, signal.SIG_IGN); os.killpg(0, signal.SIGTERM); killer.expect(0.3); "
    assert ending(start(script + "time.sleep(100)"))[1] == -signal.SIGVTALRM


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGTSTP] if freeze_killer.AVAILABLE else [])
def test_a_run_that_is_suspended_as_a_whole_goes_on(number):
    rank = start(f"killer.expect(2); os.killpg(0, {number:d})")
    os.waitpid(rank.pid, os.WUNTRACED)
    time.sleep(3)  # any longer would do as well
    os.killpg(rank.pid, signal.SIGCONT)
    assert ending(rank) == ("", 0)
