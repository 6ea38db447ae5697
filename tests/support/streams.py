"""Users' streams and samplers, and a plain loop to compare their runs with."""

import os
import random
import signal
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler, default_collate, get_worker_info

from tests.support.planted import Net, Rows, job


class Plain(IterableDataset):
    """Has no state to save, counts its own epochs, and shards itself among workers as torch's manual says."""

    classes = 3

    def __init__(self, count, seed=0, noise=0.0, bad=None, fault="planted"):
        self.rows, self.passes, self.bad, self.fault = Rows(count, seed, noise), 0, bad, fault

    def __iter__(self):
        order, worker = list(range(len(self.rows))), get_worker_info()
        random.Random(self.passes).shuffle(order)
        self.passes += 1
        for position, index in enumerate(order[worker.id :: worker.num_workers] if worker else order):
            x, y = self.rows[index]
            if position == self.bad and not Path("mended").exists():
                if self.fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                x = {"shape": x[:2], "spoilt": x * torch.nan}[self.fault]
            yield x, y


class Stateful(IterableDataset):
    """Goes on from its position, and hands out one buffer again and again. It notes each read in the file `reads`."""

    def __init__(self, count, seed=0, noise=0.0, arrays=False):
        self.rows, self.position, self.passes, self.arrays = Rows(count, seed, noise), 0, 0, arrays

    def __iter__(self):
        buffer = torch.empty(6)
        while self.position < len(self.rows):
            with Path("reads").open("a") as file:
                print(self.passes * len(self.rows) + self.position, file=file)
            x, y = self.rows[(self.position + 7 * self.passes) % len(self.rows)]
            self.position += 1
            yield buffer.copy_(x), y
        self.position, self.passes = 0, self.passes + 1

    def state_dict(self):
        place = [self.position, self.passes]
        return {"place": np.array(place) if self.arrays else place}

    def load_state_dict(self, state):
        self.position, self.passes = state["place"]


class Sized(Plain):
    def __init__(self, length, **options):
        super().__init__(**options)
        self.length = length

    def __len__(self):
        return self.length


def generator(count, seed=0, noise=0.0):
    rows = Rows(count, seed, noise)
    return (rows[index] for index in range(count))


def endless(count, seed=0, noise=0.0):
    while True:
        yield from generator(count, seed, noise)


def unseeded(count, seed=0, noise=0.0):
    rows = Rows(count, seed, noise)
    return (rows[index] for index in np.random.default_rng().permutation(count))


def by_rank(count, seed=0, noise=0.0):
    return generator(count, seed + dist.get_rank(), noise)


def batches(count, seed=0, noise=0.0):
    return DataLoader(Rows(count), batch_size=4)


def hugging_face(count, seed=0, noise=0.0, buffer=0):
    """Streams three Parquet files."""
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # by default, each shuffled pass ends with a pause of 5 s
    rows, files = Rows(count, seed), [f"{seed}_{part}.parquet" for part in range(3)]
    for file, x, y in zip(files, rows.x.tensor_split(3), rows.y.tensor_split(3), strict=True):
        if not Path(file).exists():
            datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()}).to_parquet(file)
    stream = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True, cache_dir="cache")
    return stream.shuffle(seed=1, buffer_size=buffer) if buffer else stream


def popping(samples):
    """Collates Hugging Face's rows, and empties them."""
    return torch.tensor([each.pop("x") for each in samples]), torch.tensor([each.pop("y") for each in samples])


def weighted(dataset):
    return WeightedRandomSampler(1.0 + 3 * dataset.y, 40)


def sharded(dataset):
    return torch.utils.data.DistributedSampler(dataset, num_replicas=2, rank=0)


def own_rank():
    return [dist.get_rank()] * 4


class Curriculum:
    """Counts its own epochs, and has a generator with no seed."""

    def __init__(self, dataset):
        self.passes, self.generator = 0, np.random.default_rng()

    def __len__(self):
        return 40

    def __iter__(self):
        self.passes += 1
        return iter(self.generator.integers(10 * self.passes, size=40))


class Listed:
    def __init__(self, indices, length=None, then=None):
        self.indices, self.length, self.then = indices, len(indices) if length is None else length, then

    def set_epoch(self, epoch):
        self.indices = self.then if epoch and self.then else self.indices

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(self.indices)


def sgd_job(*overrides, **model):
    """The settings that `plain_loop` follows."""
    optimizer = "optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0.9", "optimizer.weight_decay=0"
    return job(
        *optimizer, "++optimizer.nesterov=false", "scheduler=none", "trainer.precision=fp64", *overrides, **model
    )


def plain_loop(epochs, collate=default_collate):
    """The model after batches of 16 from each of these iterables of samples."""
    torch.manual_seed(0)
    model = Net().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for samples in epochs:
        samples = [(s[0].clone(), s[1]) if isinstance(s, tuple) else s for s in samples]
        for x, y in DataLoader(samples, 16, collate_fn=collate):
            optimizer.zero_grad()
            F.cross_entropy(model(x.double()), y).backward()
            optimizer.step()
    return model
