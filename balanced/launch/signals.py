"""Every signal handler, signal mask and parent-death check. Standard library only: the freeze killer imports it."""

import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from multiprocessing import resource_tracker
from typing import Any

_STOPS = signal.SIGINT, signal.SIGTERM
_in_child = False  # this process was started by `run_in_children`


def _can_handle(name: str) -> bool:
    return hasattr(signal, name) and threading.current_thread() is threading.main_thread()


@contextmanager
def _handling(handlers: Mapping[str, Any]) -> Iterator[None]:
    numbers = {getattr(signal, name): handler for name, handler in handlers.items() if _can_handle(name)}
    before = {number: signal.signal(number, handler) for number, handler in numbers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def stopping_gracefully(stop: Callable[[int], None], is_stopping: Callable[[], object]) -> AbstractContextManager[None]:
    """SIGINT and SIGTERM call `stop` with their number. Once `is_stopping()`, Ctrl-C raises KeyboardInterrupt."""

    def handler(number: int, frame: Any) -> None:
        if number == signal.SIGINT and is_stopping():
            raise KeyboardInterrupt
        stop(number)

    if _in_child:  # it keeps the handler: its parent may forward a signal that it has already obeyed
        signal.signal(signal.SIGTERM, handler)
        return nullcontext()
    return _handling({"SIGINT": handler, "SIGTERM": handler})


def cancelling_dump_on_suspend() -> AbstractContextManager[None]:
    """Ctrl-Z cancels `faulthandler.dump_traceback_later`, whose clock would run on while the process is suspended."""

    def suspend(number: int, frame: Any) -> None:
        faulthandler.cancel_dump_traceback_later()
        os.kill(os.getpid(), signal.SIGSTOP)

    return _handling({"SIGTSTP": suspend})


def keeping_sigchld() -> AbstractContextManager[None]:
    """Undo any SIGCHLD handler that the block installs."""
    handler = signal.getsignal(signal.SIGCHLD) if _can_handle("SIGCHLD") else None
    return _handling({} if handler is None else {"SIGCHLD": handler})


@contextmanager
def blocked(numbers: Iterable[int]) -> Iterator[None]:
    """Block signals in this thread. Processes that it starts meanwhile inherit the mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def sparing_children() -> AbstractContextManager[None]:
    """Block SIGINT and SIGTERM, so that children started meanwhile survive a signal to the whole process group."""
    resource_tracker.ensure_running()  # starting it later would undo the mask
    return blocked(_STOPS)


def init_child() -> None:
    """Set up a rank or a sweep's job: it leaves Ctrl-C to its parent, which forwards SIGTERM, and dies with it."""
    global _in_child
    _in_child = True
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def init_loader_worker() -> None:
    """Obey the parent's SIGTERM alone. A scheduler signals every process, and the run needs batches until it saves."""

    def wait_for_sigterm() -> None:
        while not is_parent(signal.sigwaitinfo([signal.SIGTERM]).si_pid):
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=wait_for_sigterm, daemon=True).start()


def is_parent(pid: int) -> bool:
    """Whether `pid` is this process's parent. It turns false when that dies."""
    return os.getppid() == pid


def _exit_with_parent() -> None:
    """By multiprocessing's pipe, as to the system the parent may be the fork server."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":
        import fcntl

        # The kernel then kills this process as the pipe closes, even if it is stopped or holds the GIL.
        with suppress(OSError):
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    parent.join()
    os._exit(1)


@cache
def exit_once_orphaned(parent: int, busy: AbstractContextManager[Any]) -> None:
    """End this process once `parent` has died and the lock `busy` is free."""

    def watch() -> None:
        while is_parent(parent):
            time.sleep(0.5)
        with busy:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
