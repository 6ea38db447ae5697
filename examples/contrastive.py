"""`WholeBatchLoss`: two towers, with every other pair of the batch as a negative, on any split and in any memory."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from balanced import BalancedStep, WholeBatchLoss


class Towers(nn.Module):
    """An encoder for each side of a pair, and a learned temperature."""

    def __init__(self) -> None:
        super().__init__()
        self.image, self.text = (nn.Sequential(nn.Linear(width, 32), nn.GELU(), nn.Linear(32, 8)) for width in (20, 12))
        self.logit_scale = nn.Parameter(torch.tensor(2.0))


def embed(model: Towers, shard: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Runs on each device and micro-batch. Only what it returns is gathered."""
    return F.normalize(model.image(shard[0])), F.normalize(model.text(shard[1]))


def info_nce(model: Towers, features: tuple[Tensor, Tensor]) -> tuple[Tensor, int, dict[str, Tensor]]:
    """Runs once, on the rows of the whole batch."""
    images, texts = features
    logits, targets = model.logit_scale.exp() * images @ texts.T, torch.arange(len(images), device=images.device)
    loss = F.cross_entropy(logits, targets, reduction="sum")
    return loss, len(targets), {"accuracy": (logits.argmax(1) == targets).sum()}


torch.manual_seed(0)
meanings = torch.randn(1280, 6)
images, texts = (meanings @ torch.randn(6, width) + 0.1 * torch.randn(1280, width) for width in (20, 12))
train = DataLoader(TensorDataset(images[:1024], texts[:1024]), batch_size=128, shuffle=True)
val = DataLoader(TensorDataset(images[1024:], texts[1024:]), batch_size=128)

# Each pair has 127 negatives, though no device runs more than half of its share at a time.
loss_fn = WholeBatchLoss(forward=embed, loss=info_nce)
step = BalancedStep(Towers(), loss_fn, partial(torch.optim.AdamW, lr=0.02), gpu0_bsz=8, accumulate=2)

for epoch in range(3):
    for batch in train:
        step(batch)
    scores = step.evaluate(val)
    print(f"epoch {epoch}: validation loss {scores['loss']:.4f}, accuracy among 128 {scores['accuracy']:.3f}")
