"""Users' samples, collate functions and models whose batches have no row per sample, some with bad samples."""

import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tests.support.planted import Rows, out_of_memory


def sequences(lengths=(6, 1, 3, 6, 2, 4, 5, 6, 3, 1, 2, 6, 4)):
    """Samples of ([length, 4], label). The longest is as long as a batch of 6."""
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(n, 4, generator=generator, dtype=torch.float64), i % 3) for i, n in enumerate(lengths)]


def patches():
    """Each batch of 6 has 6 rows in all, and the first has one for each sample."""
    return sequences([1] * 6 + [0, 2, 1, 1, 2, 0])


def labels(samples):
    return torch.tensor([label for _, label in samples])


def as_lists(samples):
    return [x.expand(3, -1, -1) for x, _ in samples], labels(samples)


def time_major(samples):
    return pad_sequence([x for x, _ in samples]), labels(samples)


def padded(samples):
    return pad_sequence([x for x, _ in samples], batch_first=True), labels(samples)


def flattened(samples):
    return {"rows": torch.cat([x for x, _ in samples]), "counts": torch.tensor([len(x) for x, _ in samples])}, labels(
        samples
    )


def square_mask(samples):
    x, y = padded(samples)
    return {"x": x, "mask": torch.ones(x.size(1), x.size(1)).tril()}, y


def as_graphs(samples):
    from torch_geometric.data import Batch, Data

    chains = [
        Data(x=x, edge_index=torch.stack([torch.arange(len(x)), torch.arange(len(x)).roll(1)])) for x, _ in samples
    ]
    return Batch.from_data_list(chains), labels(samples)


def two_views(samples):
    x = torch.stack([x.sum(0) for x, _ in samples])
    return torch.cat([x, x.tanh()]), torch.arange(2 * len(x)).roll(len(x))


def contrastive(model, batch):
    z = model(batch[0])
    return F.cross_entropy(z @ z.T, batch[1], reduction="sum"), len(z)


class Pooling(nn.Linear):
    """Sums each sample's rows, in whatever way `kind` lays them out. It runs out of memory on more than `most`."""

    def __init__(self, kind, most=99):
        super().__init__(4, 3)
        self.kind, self.most = kind, most

    def forward(self, x=None, mask=None, rows=None, counts=None):
        if self.kind == "as_lists":
            x = torch.stack([image.sum((0, 1)) for image in x])
        elif self.kind == "flattened":
            x = torch.stack([part.sum(0) for part in rows.split(counts.tolist())])
        elif self.kind == "as_graphs":
            sent = x.x[x.edge_index[0]] * x.x[x.edge_index[1]]
            x = sent.new_zeros(x.num_graphs, 4).index_add(0, x.batch[x.edge_index[1]], sent)
        elif self.kind == "square_mask":
            x = ((mask @ x) * x).sum(1)
        elif self.kind != "two_views":
            x = x.sum(0 if self.kind == "time_major" else 1)
        return out_of_memory() if len(x) > self.most else super().forward(x)


def per_sample(model, batch):
    """It reads the mode of whatever stands for the model."""
    output = model(**batch[0]) if isinstance(batch[0], dict) else model(batch[0])
    return F.cross_entropy(output * (1 + model.training), batch[1], reduction="sum"), len(batch[1])


def scenes():
    generator, box = torch.Generator().manual_seed(0), torch.tensor([[2.0, 3.0, 20.0, 24.0]])
    images = [torch.rand(3, 32 + 2 * i, 40, generator=generator) for i in range(9)]
    return [
        (x, {"boxes": box + torch.arange(i % 3)[:, None], "labels": torch.arange(i % 3)}) for i, x in enumerate(images)
    ]


def zipped(samples):
    return tuple(zip(*samples, strict=True))


def detector():
    """Images are resized alike, as a detector pads them to the largest that it is given."""
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Tanh())
    backbone.out_channels = 8
    return RetinaNet(backbone, 2, anchor_generator=AnchorGenerator(((16,),), ((1.0,),)), fixed_size=(32, 32))


def detection(model, batch):
    model.train()  # a detector gives its losses in this mode alone
    return sum(model(*batch).values()) * len(batch[0]), len(batch[0])


def unstacking(model, batch):
    return per_sample(model, ([x.expand(3, -1, -1) for x in batch[0]], batch[1]))


class Faulty(Rows):
    """Sample 37 has `fault`, until the file `mended` exists."""

    def __init__(self, count, fault, **options):
        super().__init__(count, **options)
        self.fault = fault

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        if index != 37 or Path("mended").exists():
            return x, y
        faults = {
            "key": lambda: {}["label"],
            "stop": lambda: next(iter(())),
            "exit": lambda: sys.exit(0),
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "shape": lambda: (x[:5], y),
            "spoilt": lambda: (x * torch.nan, y),
            "target": lambda: (x, y + 9),
        }
        return faults[self.fault]()


class FaultyInBulk(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Prebatched(Rows):
    """`__getitems__` returns the finished batch, with time on axis 0."""

    def __getitems__(self, indices):
        return [self.x[indices].T, self.y[indices]]

    @staticmethod
    def collate(batch):
        return batch


_MODULES_OWN = np.random.default_rng(0)


class Jitter:
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self):
        return torch.rand((), generator=self.generator, dtype=torch.float64).item()


class Drawing(torch.utils.data.Dataset):
    """A sample is a draw from each of the generators that a dataset might keep."""

    def __init__(self):
        hidden = random.Random(0)
        self.transforms, self.late = [Jitter(), np.random.RandomState(0).rand, lambda: hidden.random()], None

    def __len__(self):
        return 24

    def __getitem__(self, index):
        self.late = self.late or np.random.default_rng(1)
        draws = [*(draw() for draw in self.transforms), self.late.random(), _MODULES_OWN.random()]
        return torch.tensor(draws, dtype=torch.float64)


def job(folder, collate, *overrides, samples="sequences", task="per_sample", most=99):
    data = f"{{_target_: tests.support.collated.{samples}}}"
    groups = {
        "data": f"train: {data}\nval: {data}\ncollate: {{_target_: tests.support.collated.{collate}, _partial_: true}}",
        "model": f"{{_target_: tests.support.collated.Pooling, kind: {collate}, most: {most}}}",
        "task": f"{{_target_: tests.support.collated.{task}, _partial_: true}}",
    }
    for group, text in groups.items():
        (folder / "my" / group).mkdir(parents=True, exist_ok=True)
        (folder / "my" / group / "mine.yaml").write_text(text)
    settings = "optimizer=sgd optimizer.lr=0.1 scheduler=none trainer.epochs=2 trainer.batch_size=6"
    settings += " trainer.precision=fp64 trainer.shuffle=false"
    return [f"--config-dir={folder / 'my'}", *(f"{group}=mine" for group in groups), *settings.split(), *overrides]
