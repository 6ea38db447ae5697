"""No silent hang, no process left behind, and `balanced doctor`."""

import json
import multiprocessing
import signal
import sys

import pytest
import torch

from balanced.launch.watchdog import Status, blame
from tests.support import bugs
from tests.support.planted import job
from tests.support.processes import ChildRun, until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and process groups")
DDP = "parallel=ddp", "parallel.devices=[cpu,cpu]"
TIMEOUT = "parallel.timeout_s=1", "+model.clock=true"  # a second of `watchdog_clock`


def assert_failed(run, *words):
    run.refused(*words)
    assert run.summary["status"] == "failed" and words[0] in run.summary["error"]
    # joblib keeps the workers of an earlier test's sweep.
    assert not [child for child in multiprocessing.active_children() if not child.name.startswith("Loky")]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_is_named(train, rank):
    assert_failed(train(*job(*DDP, fault="kill", at=3, rank=rank), ok=False), f"Rank {rank} was killed by SIGKILL")


def test_a_frozen_rank_is_named_and_not_the_one_that_waits(train):
    run = train(*job(*DDP, *TIMEOUT, fault="freeze", at=3, rank=1), ok=False)
    assert_failed(run, "Rank 1 is frozen")
    assert "Rank 0" not in run.err and "ddp" in (run.folder / "stacks_rank0.txt").read_text()


@pytest.mark.slow
def test_ranks_that_all_freeze_are_ended(tmp_path):
    with ChildRun(tmp_path / "run", *job(*DDP, *TIMEOUT, fault="hold", at=3)) as run:
        assert run.wait() == 1
        until(lambda: not run.members())
    summary = json.loads((run.folder / "summary.json").read_text())
    assert summary["status"] == "failed" and "is frozen" in summary["error"]
    assert run.output.count("Error: ") == 1 and "planted.py" in run.output


@pytest.mark.parametrize(("fault", "rank", "norm"), [("sleep", 1, True), ("sleep in backward", 0, False)])
def test_a_stalled_rank_is_named_and_not_the_one_that_waits(train, fault, rank, norm):
    run = train(*job(*DDP, *TIMEOUT, fault=fault, at=3, rank=rank, norm=norm), ok=False)
    assert_failed(run, f"Rank {rank} (cpu) stalled in step 3", "parallel.timeout_s")
    assert f"Rank {1 - rank}" not in run.err
    assert "planted.py" in (run.folder / f"stacks_rank{rank}.txt").read_text()


@pytest.mark.parametrize(
    ("layout", "fault", "rows", "device"),
    [
        ("parallel=single", "sleep", 16, 0),
        ("parallel=balanced +model.norm=true", "sleep", 5, 1),
        ("parallel=balanced", "sleep in backward", 8, 2),
        ("parallel=balanced_gather", "sleep", 5, 1),
    ],
)
def test_a_stalled_device_is_named(tmp_path, layout, fault, rows, device):
    settings = *layout.split(), "parallel.devices=[cpu,cpu,cpu]", "parallel.split=[3,5,8]", *TIMEOUT
    with ChildRun(tmp_path / "run", *job(*settings, fault=fault, rows=rows)) as run:
        assert run.wait() == 1
    summary = json.loads((run.folder / "summary.json").read_text())
    assert summary["status"] == "failed" and summary["error"].startswith(f"Device {device} (cpu) stalled in step 1")
    assert run.output.count("Error: ") == 1 and "planted.py" in (run.folder / "stacks.txt").read_text()


def test_ranks_that_all_wait_point_to_the_links():
    waiting, saving = Status(1, 9.0, "step 1", True, "cpu"), Status(1, 0.0, None, False, "cpu")
    assert "balanced doctor" in blame([waiting, waiting], [], 5)
    assert blame([saving, waiting], [], 5) is None


def test_a_ranks_exception_is_shown_once_with_its_own_traceback(train):
    run = train(*job(*DDP, fault="raise", at=3, rank=1), ok=False)
    assert run.status == 1 and run.summary["status"] == "failed"
    assert run.err.count("Traceback") == run.err.count("ZeroDivisionError: planted") == 1
    assert "Rank 1 failed" in run.err and "planted.py" in run.err


def test_a_long_evaluation_is_no_stall(train):
    # Rank 0 has no share, so it waits out all 25 batches.
    settings = *DDP, *TIMEOUT, "parallel.gpu0_bsz=0", "trainer.max_steps=1", "data.val.count=400"
    assert train(*job(*settings, pause=0.2)).summary["val_samples"] == 400


def one_step(folder, slow):
    settings = DDP[1], "parallel.timeout_s=3", "trainer.max_steps=1"
    return ChildRun(folder, *job(*slow.split(), *settings, clock=True))


@pytest.mark.parametrize(
    "slow", ["+model.fault=compile parallel=single", "+model.pause=0.7 parallel.gpu0_bsz=auto data.val.count=2"]
)
def test_compiling_and_planning_are_no_stalls(tmp_path, slow):
    with one_step(tmp_path / "run", slow) as run:
        assert run.wait() == 0, run.output


def test_a_forward_pass_that_takes_as_long_as_that_compiling_is_a_stall(tmp_path):
    with one_step(tmp_path / "run", "+model.pause=5 parallel=single trainer.check=false") as run:
        assert run.wait() == 1 and "stalled in step 1" in run.output, run.output


ENDLESS = *DDP, "trainer.epochs=100000"


@pytest.mark.parametrize(("number", "workers"), [(signal.SIGINT, 1), (signal.SIGTERM, 1)])
def test_a_signal_to_the_whole_group_saves_and_leaves_no_process(tmp_path, number, workers):
    with ChildRun(tmp_path / "run", *job(*ENDLESS, f"trainer.workers={workers}", pause=0.01)) as run:
        run.wait_for("checkpoints/best.pt")
        run.signal_all(number)
        assert run.wait() == 130 and "Traceback" not in run.output, run.output
        until(lambda: not run.members())
    summary = json.loads((run.folder / "summary.json").read_text())
    assert summary["status"] == "interrupted" and (run.folder / f"checkpoints/step_{summary['steps']:08d}.pt").exists()


@pytest.mark.slow
def test_a_killed_parent_leaves_no_rank_and_no_loader(tmp_path):
    frozen = tmp_path / "frozen"
    overrides = job(*ENDLESS, "trainer.workers=1", fault="freeze", at=3, rank=1, once=str(frozen))
    with ChildRun(tmp_path / "run", *overrides) as run:
        until(frozen.exists)
        assert len(run.members()) >= 5
        run.process.kill()
        until(lambda: not run.members())


def test_doctor(cli):
    doctor = cli("doctor", "--devices", "cpu,cpu")
    assert doctor.status == 0
    for words in torch.__version__, "virtual", "copy cpu to cpu: values right", "over 2 ranks (gloo)", "No fault":
        assert words in doctor.out
    cli("doctor", "--devices", "gpu").refused("'gpu' is not a device")
    cli("doctor", "--timeout", "0").refused("--timeout=0")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(torch.zeros_like, "wrong as zeros"), (lambda t: t.index_fill(0, torch.tensor(9), 0), " 1 of ")],
)
def test_doctor_finds_wrong_values(cli, spoil, words):
    with bugs.link_delivers(spoil):
        cli("doctor", "--devices", "cpu").refused(words, "IOMMU", "NCCL_P2P_DISABLE=1")


def test_a_run_tests_its_links_before_its_first_step(train):
    with bugs.link_of_the_cpu_delivers_zeros():
        run = train(*job(), ok=False)
    assert_failed(run, "wrong as zeros", "IOMMU")
    assert run.summary["steps"] == 0
