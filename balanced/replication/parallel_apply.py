"""Running one job for each replica, side by side.

Replicas on different GPUs run in threads of their own. Those that share hardware take turns: threads would only
fight there for the interpreter and for the one default generator.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from balanced.comm.collectives import Reduce, all_reduce_in_place
from balanced.core.devices import CPU, DeviceStream
from balanced.replication.rendezvous import AbandonedError, Combine, Part, Rendezvous, T
from balanced.replication.rng import ReplicaRng, seeding
from balanced.replication.thread_safety import Permit, ThreadLocals, guard_torch
from balanced.utils.heartbeat import heartbeat

log = logging.getLogger("balanced")
_LAUNCH_BOUND = "cuda"  # the devices on which the host can be the limit
_ADVISE_AFTER = 50  # passes: a shorter run has little to gain
_ADVICE = (
    "Whole-batch BatchNorm is running without CUDA graphs. That can be slower than nn.DataParallel, as the devices "
    "meet in every layer. For speed use parallel=ddp, or batchnorm=local, which normalises each share alone as "
    "DataParallel does. If the model can be replayed, parallel=balanced or BalancedStep with graphs on is quickest."
)


def _hardware(stream: DeviceStream) -> torch.device:
    return stream.device if stream.device.type == "cuda" else CPU


def _bind(device: torch.device) -> None:
    """A new thread has no CUDA context until it makes a runtime call, and cuBLAS would warn of that."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.current_stream(device).query()


def _blame(error: BaseException, where: str) -> None:
    """Say where `error` happened, keeping its type so that callers can still catch it."""
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{error.args[0]} [{where}]",)
    elif hasattr(error, "add_note"):
        error.add_note(f"[{where}]")


class ReplicaContext:
    """What a replica's job is given: its stream, its generators, and collectives with the other replicas."""

    def __init__(self, stream: DeviceStream, rng: ReplicaRng, rendezvous: Rendezvous) -> None:
        self.stream, self.rng, self._rendezvous = stream, rng, rendezvous
        self._permit, self._name = Permit(rng, rendezvous.running), str(stream)

    def _resume(self) -> None:
        self._rendezvous.await_turn(self.stream)
        self._permit.acquire()
        heartbeat.working[self.stream.index] = self._name

    def _pause(self) -> None:
        heartbeat.working.pop(self.stream.index, None)
        self._permit.release()
        self._rendezvous.end_turn(self.stream)

    def run(self, job: Callable[["ReplicaContext"], T]) -> T:
        """Run `job` on this replica's stream, when its turn comes."""
        self._rendezvous.arrive(self.stream)
        self._resume()
        try:
            with self.stream.scope():
                return job(self)
        finally:
            self._pause()

    def collective(self, key: Hashable, part: Part, combine: Combine[Part, T]) -> T:
        """Wait for the other jobs. The last to arrive runs `combine`, which turns all parts into a result for each."""
        while (result := self._rendezvous.collective(self.stream, key, part, combine)) is None:
            self._pause()
            self._resume()
        return result

    def exchange(self, key: Hashable, tensor: Tensor, reduce: Reduce) -> Tensor:
        """Wait for the other jobs, and get `reduce` of all their tensors, stacked. It may overwrite `tensor`."""
        return self.collective(key, tensor, lambda parts: all_reduce_in_place([*parts.values()], [*parts], reduce))


class ReplicaThreads:
    """The worker threads and random generators of a device list: torch's `parallel_apply`, with collectives."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        if any(device.type == "cuda" for device in devices):
            torch.cuda.init()
        self._rngs = [ReplicaRng(device) for device in devices]
        self._draws_on_cpu = False  # whether a replica on a GPU has, as LayerDrop does
        self._tried: set[Hashable] = set()  # the kinds of pass that have been watched for that
        # A device keeps its thread: cuBLAS holds a workspace for each pair of thread and stream.
        self._threads = [ThreadPoolExecutor(1, f"balanced-device{i}", _bind, (d,)) for i, d in enumerate(devices)]
        self._has_synced = False
        self._passes_without_graphs = 0  # of those that sync
        self._busy = threading.Lock()

    def close(self) -> None:
        for thread in self._threads:
            thread.shutdown()

    def seeded(self, streams: Iterable[DeviceStream]) -> AbstractContextManager[None]:
        """New random streams for one pass of `streams`."""
        return seeding([self._rngs[stream.index] for stream in streams])

    @contextmanager
    def _seeded_for_jobs(self, streams: Sequence[DeviceStream], kind: Hashable, parallel: bool) -> Iterator[None]:
        """Replicas on GPUs get CPU streams in the first pass of a `kind`, and from then on if they use them."""
        rngs = [self._rngs[stream.index] for stream in streams]
        on_gpus = [each for each in rngs if each.on_gpu] if len(rngs) > 1 else []
        on_cpu = bool(on_gpus) and (self._draws_on_cpu or kind not in self._tried)
        if parallel:
            guard_torch(cpu_generator=on_cpu or len(on_gpus) < len(rngs))
        with seeding(rngs, on_cpu):
            before = torch.get_rng_state() if on_gpus and not self._draws_on_cpu else None
            yield
            if before is not None:
                self._tried.add(kind)
                self._draws_on_cpu = any(map(ReplicaRng.used_cpu, on_gpus)) or not before.equal(torch.get_rng_state())

    def run(
        self,
        job: Callable[[ReplicaContext], T],
        shares: Mapping[DeviceStream, int],
        *,
        sync: bool = False,
        inline: bool = False,
        training: bool = True,
    ) -> list[T]:
        """Run `job` on each device of `shares`. With `sync` the jobs may run collectives.

        `inline` is for replicas with CUDA graphs: it uses no thread, unless the jobs have needed theirs before.
        """
        streams, hardware = list(shares), {stream: _hardware(stream) for stream in shares}
        rendezvous = Rendezvous(hardware)
        parallel = rendezvous.running is not None
        results: dict[DeviceStream, T] = {}
        errors: list[BaseException] = []

        def work(group: Sequence[DeviceStream]) -> None:
            for stream in group:
                try:
                    if not rendezvous.abandoned:
                        results[stream] = ReplicaContext(stream, self._rngs[stream.index], rendezvous).run(job)
                except AbandonedError:
                    pass
                except BaseException as error:
                    _blame(error, f"on {stream}, with a share of {shares[stream]} of {sum(shares.values())} rows")
                    errors.append(error)
                    rendezvous.abandon()
                rendezvous.leave(stream)

        with self._busy, self._seeded_for_jobs(streams, (training, torch.is_grad_enabled()), parallel):
            self._has_synced |= sync
            if sync and not inline and any(stream.device.type == _LAUNCH_BOUND for stream in streams):
                self._passes_without_graphs += 1
                if self._passes_without_graphs == _ADVISE_AFTER:
                    log.warning(_ADVICE)
            if self._has_synced:
                self._in_threads(work, [[stream] for stream in streams], rendezvous)
            elif inline or not parallel:
                work(sorted(streams, key=lambda stream: stream.cuda is None))  # GPUs first: they run on meanwhile
            else:
                groups = {each: [s for s in streams if hardware[s] == each] for each in hardware.values()}
                self._in_threads(work, list(groups.values()), rendezvous)
            if errors:
                results.clear()
                del errors[1:]
                raise errors.pop()
        return [results.pop(stream) for stream in streams]

    def _in_threads(self, work: Callable[..., None], groups: list[list[DeviceStream]], rendezvous: Rendezvous) -> None:
        settings = ThreadLocals()

        def work_as_caller(group: Sequence[DeviceStream]) -> None:
            with settings.applied():
                work(group)

        futures: list[Future[Any]] = []
        try:
            futures.extend(self._threads[group[0].index].submit(work_as_caller, group) for group in groups)
            wait(futures)  # one wake-up, not one for each
            for future in futures:
                future.result()
        except BaseException:  # Ctrl-C
            rendezvous.abandon()
            wait(futures)
            raise
