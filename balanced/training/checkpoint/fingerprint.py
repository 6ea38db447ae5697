"""A dataset's fingerprint: digests of some of its samples, by which a resume notices that the data has changed."""

import dataclasses
import hashlib
import multiprocessing
import time
from collections import defaultdict
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from balanced.checks.rollback import Rollback
from balanced.utils import pytree
from balanced.utils.heartbeat import heartbeat
from balanced.utils.seeding import mix, own_generators, reseed, seed_host

Fingerprint = dict[str, Any]  # the dataset's `length`, how many `samples` were read, and a digest of their `fields`
_MOST, _SECONDS = 1024, 0.25  # a new fingerprint ends at whichever comes first
_STRIDE = 2_654_435_761  # a prime, so that the samples spread over the dataset and none comes twice
_WORKER_SECONDS = 30


def take(dataset: Any, in_worker: bool, samples: int | None = None) -> Fingerprint:
    """A fingerprint of that many `samples`, or of as many as are quickly read, up to one that cannot be loaded.

    `in_worker` reads them in a child process: loader workers would all share a file that the dataset opened here.
    """
    if not in_worker:
        start = Rollback([dataset])  # it may cache what it draws
        try:
            return _read(dataset, samples)
        finally:
            start.restore()
    receiver, sender = multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.Process(target=_send, args=(sender, dataset, samples), daemon=True)
    worker.start()
    sender.close()
    found: Fingerprint = {"length": len(dataset), "samples": 0, "fields": {}}
    with receiver, suppress(EOFError):  # the loader will name a sample that kills or stalls a worker
        found = receiver.recv() if receiver.poll(_WORKER_SECONDS) else found
    worker.kill()
    worker.join()
    return found


def difference(then: Fingerprint, now: Fingerprint) -> str | None:
    """How the data has changed, in words. A field that was random either time says nothing."""
    if then["length"] != now["length"]:
        return f"it had {then['length']:,} samples and has {now['length']:,}"
    digests = [(then["fields"].get(key, ""), now["fields"].get(key, "")) for key in then["fields"] | now["fields"]]
    if then["samples"] == now["samples"] and any(old != new and None not in (old, new) for old, new in digests):
        return "its samples differ"
    return None


def _send(sender: Connection, dataset: Any, samples: int | None) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    sender.send(_read(dataset, samples))


def _read(dataset: Any, samples: int | None) -> Fingerprint:
    """Each sample is loaded twice under one seed. A field that still differs draws from elsewhere, and is None."""
    length, count, deadline = len(dataset), 0, time.monotonic() + _SECONDS
    digests: dict[str, Any] = defaultdict(lambda: hashlib.blake2b(digest_size=16))
    random_fields: set[str] = set()
    with suppress(Exception, SystemExit):  # the loader will name that sample
        _fields(dataset, length - 1)  # at its first read it may draw its split from a generator as the user seeded it
        for number, generator in enumerate(own_generators(dataset)):
            reseed(generator, mix("fingerprint", number))
        while count < min(length, _MOST if samples is None else samples):
            if samples is None and count and time.monotonic() > deadline:
                break
            index = (count * _STRIDE - 1) % length
            heartbeat.beat(f"loading sample {index} for the data's fingerprint")
            first, second = _fields(dataset, index), _fields(dataset, index)
            random_fields |= {key for key in first | second if first.get(key) != second.get(key)}
            for key, data in first.items():
                digests[key].update(data)
            count += 1
    heartbeat.beat(None)
    fields = {key: digest.hexdigest() for key, digest in digests.items()} | dict.fromkeys(random_fields)
    return {"length": length, "samples": count, "fields": fields}


def _fields(dataset: Any, index: int) -> dict[str, bytes]:
    seed_host(index)
    sample = dataset.__getitems__([index]) if hasattr(dataset, "__getitems__") else [dataset[index]]
    sample = sample[0] if isinstance(sample, list) and len(sample) == 1 else sample
    return {str(key): content(part) for key, part in (_parts(sample) or {"": sample}).items()}


def _parts(value: Any) -> dict[Any, Any]:
    """Those of a container, of any dataclass, and of an object that holds tensors or NumPy arrays."""
    if parts := pytree.children(value):
        return parts
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    attributes = getattr(value, "__dict__", {})
    holds_array = any(isinstance(each, np.ndarray) for each in attributes.values())
    return attributes if holds_array and not hasattr(value, "__array_interface__") else {}


def content(value: Any) -> bytes:
    """The bytes of a value's numbers and text. Other objects count as empty, as their repr may hold an address."""
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    if isinstance(value, str | bytes | int | float | None):
        return ascii(value).encode()
    if hasattr(value, "__array_interface__"):  # NumPy's and Pillow's
        array = np.asarray(value)
        return content(array.tolist()) if array.dtype.hasobject else f"{array.shape}".encode() + array.tobytes()
    parts = _parts(value)
    return b"(%b)" % b",".join(content(parts[key]) for key in (sorted(parts, key=str)))
