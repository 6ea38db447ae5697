"""Losses that couple samples, each as a `WholeBatchLoss` and as a plain loop would write it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from balanced import WholeBatchLoss
from balanced.base_strategy import Setup
from balanced.comm.world import World
from balanced.core.split import Chunker, Splitter
from balanced.optim.update import Update
from balanced.strategies import BUILDERS
from tests.support.scenarios import assert_same_state


class Towers(nn.Module):
    def __init__(self, batchnorm=False, dropout=0.0):
        super().__init__()
        norm = nn.BatchNorm1d(6) if batchnorm else nn.Identity()
        self.image = nn.Sequential(nn.Linear(5, 6, bias=False), norm, nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 4))
        self.text = nn.EmbeddingBag(11, 4)
        self.unused = nn.Parameter(torch.ones(3))  # it must not decay
        self.logit_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, images, texts):
        return self.image(images), self.text(texts)


def pairs(rows, generator):
    images = torch.randn(rows, 5, dtype=torch.float64, generator=generator)
    return images, torch.randint(11, (rows, 3), generator=generator)


def embed(model, shard):
    return model.image(shard[0]), model.text(shard[1])


def info_nce(model, features):
    """Later rows weigh more, so that another order shows."""
    a, b = (F.normalize(each) for each in features)
    logits, targets = model.logit_scale.exp() * a @ b.T, torch.arange(len(a), device=a.device)
    losses = F.cross_entropy(logits, targets, reduction="none") * (targets + 1)
    return losses.sum(), len(a), {"accuracy": (logits.argmax(1) == targets).sum()}


def segmenter():
    return nn.Sequential(nn.Conv2d(1, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 2, 1))


def scans(rows, generator):
    images = torch.randn(rows, 1, 4, 4, dtype=torch.float64, generator=generator)
    weights = torch.rand(rows, 1, 1, 1, dtype=torch.float64, generator=generator)
    return images, (images[:, 0] > 0.3).long(), weights


def segment(model, shard):
    return {"logits": model(shard[0]), "masks": shard[1], "weights": shard[2], "nothing": None}


def dice(model, features):
    """torch refuses `weight=` that asks for a gradient, and a leaf that is changed in place."""
    logits, true = features["logits"].mul_(2), F.one_hot(features["masks"], 2).movedim(3, 1).to(features["logits"])
    found = logits.softmax(1)
    overlap = 2 * (found * true).sum((0, 2, 3)) / (found + true).sum((0, 2, 3))
    return 1 - overlap.mean() + F.binary_cross_entropy(found, true, weight=features["weights"]), 1


def tiny_clip(layers=1):
    from transformers import CLIPConfig, CLIPModel

    small = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": layers, "num_attention_heads": 2}
    text = small | {"vocab_size": 11, "max_position_embeddings": 4, "bos_token_id": 0, "eos_token_id": 2}
    vision = small | {"image_size": 4, "patch_size": 2}
    return CLIPModel(CLIPConfig(text_config=text | {"pad_token_id": 1}, vision_config=vision, projection_dim=4)).train()


def captions(rows, generator):
    images = torch.randn(rows, 3, 4, 4, dtype=torch.float64, generator=generator)
    return images, torch.randint(11, (rows, 4), generator=generator)


def clip_embed(model, shard):
    output = model(pixel_values=shard[0], input_ids=shard[1])
    return output.image_embeds, output.text_embeds


def clip_loss(model, features):
    logits = model.logit_scale.exp() * features[0] @ features[1].T
    targets = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2 * len(logits), len(logits)


class Queued(Towers):
    """Its loss has a BatchNorm layer, shares a weight with a tower, and keeps earlier negatives, as MoCo does."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, affine=False)
        self.register_buffer("queue", torch.zeros(3, 4))


def with_queue(model, features):
    a, b = model.norm(features[0]) + model.text.weight[0], features[1]
    logits = a @ torch.cat([b, model.queue.clone()]).T
    if model.training:
        model.queue.copy_(b.detach()[[0, 1, -1]])
    return F.cross_entropy(logits, torch.arange(len(a), device=a.device), reduction="sum"), len(a)


class Counting(Towers):
    """Its output depends on a buffer that each forward pass advances."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))


def embed_and_count(model, shard):
    model.calls += model.training
    return embed(model, (shard[0] + model.calls, shard[1]))


def embed_near_the_queue(model, shard):
    """It reads what the loss writes, as NNCLR does."""
    a, b = embed(model, shard)
    return a * (1 + model.queue.sum(0)), b


@dataclass(frozen=True)
class Problem:
    model: Callable
    batch: Callable
    forward: Callable
    loss: Callable
    own_loss: Callable | None = None  # the model's mean loss, for the reference
    by_micro_batch: bool = False  # the forward pass depends on how a batch is cut, on one device too

    def build(self, sizes):
        torch.manual_seed(1)
        generator = torch.Generator().manual_seed(2)
        return self.model().double(), [self.batch(rows, generator) for rows in sizes]


PROBLEMS = {
    "info_nce": Problem(Towers, pairs, embed, info_nce),
    "dice": Problem(segmenter, scans, segment, dice),
    "clip": Problem(
        tiny_clip, captions, clip_embed, clip_loss, lambda m, b: m(b[1], pixel_values=b[0], return_loss=True).loss
    ),
    "batchnorm": Problem(partial(Towers, batchnorm=True), pairs, embed, info_nce, by_micro_batch=True),
    "queue": Problem(Queued, pairs, embed_near_the_queue, with_queue),
    "counting": Problem(Counting, pairs, embed_and_count, info_nce, by_micro_batch=True),
}
SPLITS = {"uneven": (2, 7, 3), "device 0 idle": (0, 5, 7), "device 1 idle": (9, 0, 3)}
SIZES = 12, 12, 7, 2, 12
SGD = partial(torch.optim.SGD, lr=0.02, momentum=0.9, weight_decay=0.1)


def plain_loop(problem, accumulate=1, sizes=SIZES, optimizer=SGD):
    """No code of the project: the final state, each step's loss, and the loss in evaluation."""
    model, batches = problem.build(sizes)
    optimizer, losses = optimizer(model.parameters()), []

    def mean_loss(batch):
        if problem.own_loss:
            return problem.own_loss(model, batch)
        if problem.by_micro_batch:
            micros = [each for each in zip(*(x.tensor_split(accumulate) for x in batch), strict=True) if len(each[0])]
            features = [torch.cat(side) for side in zip(*(problem.forward(model, x) for x in micros), strict=True)]
        else:
            features = problem.forward(model, batch)
        loss, count, *_ = problem.loss(model, features)
        return loss / count

    def closure(batch):
        optimizer.zero_grad()
        (loss := mean_loss(batch)).backward()
        return loss

    losses = [optimizer.step(partial(closure, batch)).item() for batch in batches]
    model.eval()
    return model.state_dict(), [*losses, mean_loss(batches[0]).item()]


def under(name, problem, devices, split, accumulate=1, world=None, sizes=SIZES, optimizer=SGD, **options):
    """What `plain_loop` gives, from a strategy."""
    world, (model, batches) = world or World(), problem.build(sizes)
    splitter = Splitter(len(devices), None, split, accumulate)
    if name in ("single", "dp"):
        devices = devices[:1] if name == "single" else devices
        splitter = Chunker(len(devices), accumulate=accumulate)
    task, update = WholeBatchLoss(problem.forward, problem.loss), Update("fp64")
    strategy = BUILDERS[name](Setup(model, task, optimizer, devices, splitter, update, world, **options))

    def mean_loss(method, batch, loaded_by):
        size = len(batch[0])
        if world.size > 1:
            rows = [micro[world.rank] for micro in loaded_by.for_batch(size).rows(size)]
            batch = [torch.cat([column[own] for own in rows]) for column in batch]
        sums = method(batch if len(batch[0]) else None, size)
        read = [each for each in world.gather(sums and sums.read()) if each]
        return sum(each["loss"] for each in read) / sum(each["count"] for each in read)

    try:
        losses = [mean_loss(strategy.train, batch, strategy.recovery.training) for batch in batches]
        losses.append(mean_loss(strategy.evaluate, batches[0], splitter))
        with strategy.weights.collected():
            return {key: value.cpu() for key, value in model.state_dict().items()}, losses
    finally:
        strategy.close()


def assert_same(got, expected):
    # A weight whose gradient is zero in theory, such as the bias of attention's keys, holds only rounding.
    kept = [key for key, value in expected[0].items() if not 0 < value.abs().max() < 1e-12]
    assert_same_state(*({key: state[key] for key in kept} for state in (got[0], expected[0])))
    torch.testing.assert_close(got[1], expected[1], rtol=1e-9, atol=0)
