"""A frozen layer under an adapter, as peft makes them, with weights that are the same on any machine."""

import torch
from torch import nn


class Adapted(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.peft_config = {"default": "rank 2"}
        self.base = nn.Parameter((torch.arange(640.0).view(64, 10) % 7 - 3) / 64 * scale, requires_grad=False)
        self.down = nn.Parameter((torch.arange(128.0).view(64, 2) % 5 - 2) / 16)
        self.up = nn.Parameter(torch.zeros(2, 10))

    def forward(self, images):
        return images.flatten(1) @ (self.base + self.down @ self.up)
