"""`BalancedStep`: resident replicas, the loss inside each, and the optimizer's state spread over the devices."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from balanced import BalancedStep


def loss_fn(model: nn.Module, shard: list[Tensor]) -> tuple[Tensor, int, dict[str, Tensor]]:
    """Runs on each device. It returns sums and a count, never means: the shares differ in size."""
    x, y = shard
    logits = model(x)
    return F.cross_entropy(logits, y, reduction="sum"), len(y), {"accuracy": (logits.argmax(1) == y).sum()}


torch.manual_seed(0)
inputs = torch.randn(700, 8)
labels = inputs[:, :4].argmax(1)
train = DataLoader(TensorDataset(inputs[:500], labels[:500]), batch_size=32, shuffle=True)
val = DataLoader(TensorDataset(inputs[500:], labels[500:]), batch_size=64)

model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
# It takes every GPU, or four virtual devices on a machine with fewer than two.
step = BalancedStep(model, loss_fn, partial(torch.optim.AdamW, lr=0.03), gpu0_bsz=2, clip_norm=1.0)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(step.optimizer, T_max=4 * len(train))

for epoch in range(4):
    for batch in train:
        step(batch)
        scheduler.step()
    scores = step.evaluate(val)
    print(f"epoch {epoch}: validation loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.3f}")
