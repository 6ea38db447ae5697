"""`BalancedDataParallel` in an ordinary training loop, with and without gathered outputs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from balanced import BalancedDataParallel

gpus = torch.cuda.device_count()
devices = [f"cuda:{i}" for i in range(gpus)] if gpus > 1 else ["cuda:0" if gpus else "cpu"] * 3

torch.manual_seed(0)
inputs = torch.randn(512, 8, device=devices[0])
labels = inputs[:, :4].argmax(1)

model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
net = BalancedDataParallel(2, model, devices).to(devices[0])  # was: nn.DataParallel(model).cuda()
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)


def summed_loss(replica: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, int]:
    return F.cross_entropy(replica(x), y, reduction="sum"), len(y)


for epoch in range(4):
    for x, y in zip(inputs.split(32), labels.split(32), strict=True):
        # The same loss both ways. `net.loss` leaves the outputs on their devices, which spares device 0's memory.
        loss = F.cross_entropy(net(x), y) if epoch < 2 else net.loss(summed_loss, x, y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.4f}")

net.eval()
with torch.no_grad():
    print(f"accuracy {(net(inputs).argmax(1) == labels).float().mean():.3f}")
