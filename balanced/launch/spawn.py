"""The process launcher: running a function in child processes, none of which outlives this one.

torch's `start_processes` would not do. Its `join` misses a rank that exits early with status 0, and without a fork
server it waits for a dead rank's loader workers. Its parent-death signal is SIGINT, which cannot end a frozen rank.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing import forkserver
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from balanced.launch import freeze_killer, signals
from balanced.launch.watchdog import IF_SLOW
from balanced.utils import torch_internals
from balanced.utils.errors import RunError, explain

Fail = Callable[[str], None]
Target = Callable[[int, Fail], Any]  # (rank, how to report a failure from any thread) -> result
_PRELOAD = ["torch", torch_internals.COMPILER, "torch.utils.tensorboard", "hydra"]
_SET_BY_TORCH = {"TORCHINDUCTOR_CACHE_DIR", "CUDA_MODULE_LOADING"}
_TERMINATE_KILLS = sys.platform == "win32"  # no handler runs there, so a child is asked to stop through its pipe


def process_context() -> Any:
    """The multiprocessing context for children: a fork server where that is safe, or else spawn."""
    if multiprocessing.get_start_method(allow_none=True) not in (None, *multiprocessing.get_all_start_methods()):
        multiprocessing.set_start_method("spawn", force=True)  # joblib's own method is unknown to our children
    fork = sys.platform == "linux" and _import_settings() == _first_import_settings() and _forks_see_gpus()
    return _forking_context() if fork else multiprocessing.get_context("spawn")


def _import_settings() -> dict[str, str]:
    """torch reads some of these as it is imported, which the fork server does once. A job may set its own."""
    names = {name for name in os.environ if name.startswith(("TORCH", "PYTORCH", "CUDA"))} - _SET_BY_TORCH
    return {name: os.environ[name] for name in names}


_first_import_settings = cache(_import_settings)


def _forking_context() -> Any:
    context = multiprocessing.get_context("forkserver")  # imports torch once for all ranks and jobs
    context.set_forkserver_preload(_PRELOAD)
    with signals.sparing_children():  # if the server died, its children would all seem dead
        forkserver.ensure_running()
    return context


def _exit_with_cuda_status() -> None:
    os._exit(0 if torch.cuda.is_available() and not torch_internals.cuda_lost_in_fork() else 1)


@cache
def _forks_see_gpus() -> bool:
    """CUDA does not survive a fork, so no import in the fork server may have started it."""
    if not torch.cuda.device_count():
        return True
    process = _forking_context().Process(target=_exit_with_cuda_status)
    process.start()
    process.join()
    return bool(process.exitcode == 0)


def _stop_on_request(requests: Connection) -> None:
    with suppress(EOFError, OSError):
        requests.recv()
        signal.raise_signal(signal.SIGTERM)


def _child(target: Target, rank: int, count: int, environment: dict[str, str], threads: int, pipe: Connection) -> None:
    signals.init_child()
    # Loader workers must be this process's own children: that is how they notice its death.
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    if pipe.readable:
        threading.Thread(target=_stop_on_request, args=(pipe,), daemon=True).start()
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(threads)
    try:
        pipe.send((True, target(rank, lambda message: pipe.send((False, message)))))
    except Exception as error:
        pipe.send((False, explain(error, rank if count > 1 else None)))
        threading.Event().wait()  # if this rank left, the others would fail too, with errors that mislead


@dataclass
class _Child:
    """A child process, and the pipe on which it sends its result or its failure."""

    rank: int
    process: Any
    pipe: Connection

    def ask_to_stop(self) -> None:
        """Ask it to save a checkpoint and end."""
        if self.pipe.writable:
            with suppress(OSError):
                self.pipe.send(None)
        else:
            self.process.terminate()


def _describe_exit(child: _Child, alone: bool) -> str:
    child.process.join(2)
    code, who = child.process.exitcode or 0, "The job's process" if alone else f"Rank {child.rank}"
    if code >= 0:
        return f"{who} exited with status {code} before the run was over."
    if (name := signal.Signals(-code).name) == freeze_killer.SIGNAL_NAME:
        return f"{who} is frozen: its process does not answer. Its stacks are on standard error. {IF_SLOW}"
    hint = " The system does that when the host runs out of memory." if name == "SIGKILL" else ""
    return f"{who} was killed by {name}.{hint}"


def _await_results(children: Sequence[_Child], tick: Callable[[], None]) -> dict[int, Any]:
    results: dict[int, Any] = {}
    while running := [child for child in children if child.rank not in results]:
        # Not for ever: a dead rank's loader workers keep its pipes open.
        with suppress(InterruptedError):  # Ctrl-C on Windows
            wait([handle for child in running for handle in (child.pipe, child.process.sentinel)], timeout=0.5)
        tick()
        failures = []
        for child in running:
            if child.pipe.poll():
                with suppress(EOFError, OSError):
                    finished, value = child.pipe.recv()
                    if finished:
                        results[child.rank] = value
                    else:
                        failures.append((child, value))
                    continue
            elif child.process.is_alive():
                continue
            raise RunError(_describe_exit(child, len(children) == 1))
        if failures:
            time.sleep(0.2)  # a rank that was killed makes the others fail: it is the one to name
            silent = (c for c in running if c.rank not in results and all(c is not f for f, _ in failures))
            dead = next((c for c in silent if (c.process.exitcode or 0) < 0), None)
            raise RunError(failures[0][1] if dead is None else _describe_exit(dead, alone=False))
    return results


def run_in_children(target: Target, count: int, stop: Callable[[], bool] = lambda: False) -> Any:
    """Run `target` in `count` processes and return rank 0's result. Once `stop()` is true, they get SIGTERM.

    The first failure ends all ranks and is raised once, as a RunError.
    """
    context, children, stopping = process_context(), list[_Child](), False

    def forward_stop(number: int = 0) -> None:
        nonlocal stopping
        stopping = True
        for child in children:
            child.ask_to_stop()

    def tick() -> None:
        if not stopping and stop():
            forward_stop()

    threads = max(1, torch.get_num_threads() // count)
    try:
        for rank in range(count):
            parent_end, child_end = context.Pipe(duplex=_TERMINATE_KILLS)
            process = context.Process(target=_child, args=(target, rank, count, dict(os.environ), threads, child_end))
            process.start()
            child_end.close()
            children.append(_Child(rank, process, parent_end))
        with signals.stopping_gracefully(forward_stop, lambda: stopping):
            results = _await_results(children, tick)
        for child in children:
            child.process.join(10)
        return results[0]
    except RunError:
        if stopping or stop():  # they were stopped before they could handle it
            raise KeyboardInterrupt from None
        raise
    finally:
        for child in children:
            child.process.kill()
        for child in children:
            child.process.join()
            child.pipe.close()
