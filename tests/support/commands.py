"""Runs started as a shell would start them, with torchrun or without."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

from tests.support import ROOT
from tests.support.processes import DEADLINE_S

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}


@contextmanager
def started(commands, folder):
    """Each in a process group of its own, with all output in one file."""
    with (folder / "output").open("w") as output:
        options = {"cwd": folder, "env": os.environ | ENVIRONMENT, "stdout": output, "stderr": output}
        processes = [subprocess.Popen(command, preexec_fn=os.setpgrp, **options) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def run_all(commands, folder):
    """The exit statuses, and all output."""
    with started(commands, folder) as processes:
        return [process.wait(DEADLINE_S) for process in processes], (folder / "output").read_text()


def torchrun(*options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    rendezvous = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"
    return [sys.executable, "-m", "torch.distributed.run", *rendezvous, *options, ROOT / "train.py"]
