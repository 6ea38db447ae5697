"""Reading a stream ahead in a process of its own.

It is no DataLoader worker: in one of those, a stream would give that worker's part of its samples, or in a new order.
"""

import multiprocessing
import os
from contextlib import suppress
from multiprocessing.connection import Connection

import torch

from balanced.launch import signals
from balanced.training.loading.source import Failure
from balanced.training.loading.stream import Place, Reading, Stream
from balanced.utils.errors import SampleError, SettingError


def read_ahead(stream: Stream, start: Place, epochs: int | None) -> Reading:
    """`stream.read(start, epochs)`, from a process that ends when this generator is closed."""
    here, there = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_send, args=(stream, start, epochs, there, here), daemon=True)
    process.start()
    there.close()
    position = start.position
    try:
        while (message := here.recv()) is not None:
            if isinstance(message, Failure):
                raise message.error()
            position = 0 if message.ends_epoch else message.samples.positions.stop
            yield message
    except (EOFError, OSError):
        raise SampleError(
            f"{stream.name}: the process that reads the stream died at sample {position} or later. The host may have "
            "run out of memory, or a sample crashes its decoder."
        ) from None
    finally:
        process.kill()
        process.join()
        here.close()


def _send(stream: Stream, start: Place, epochs: int | None, pipe: Connection, parents_end: Connection) -> None:
    parents_end.close()  # or this process would not notice the parent's death
    signals.init_loader_worker()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with suppress(EOFError, OSError):
        try:
            for batch in stream.read(start, epochs):
                pipe.send(batch)
            pipe.send(None)
        except (SampleError, SettingError) as error:
            pipe.send(Failure.of(error))
        pipe.recv()  # the parent fetches each batch's shared memory from this process
    os._exit(0)  # a thread of the stream's would keep it alive
