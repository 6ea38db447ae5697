"""A recurrent language model: the batch is on axis 1, and the state is carried from one window to the next."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from balanced import BalancedDataParallel

State = tuple[Tensor, Tensor]


class LanguageModel(nn.Module):
    """An LSTM over tokens [time, batch] that computes its own loss."""

    def __init__(self, vocab: int, width: int = 48) -> None:
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(vocab, width), nn.LSTM(width, width), nn.Linear(width, vocab)

    def forward(self, tokens: Tensor, targets: Tensor, state: State | None) -> tuple[Tensor, State]:
        """Returns a loss per token, [time, batch], so that the large logits are never gathered."""
        hidden, (h, c) = self.lstm(self.embed(tokens), state)
        losses = F.cross_entropy(self.head(hidden).transpose(1, 2), targets, reduction="none")
        return losses, (h.detach(), c.detach())


gpus = torch.cuda.device_count()
devices = [f"cuda:{i}" for i in range(gpus)] if gpus > 1 else ["cuda:0" if gpus else "cpu"] * 3

text = "the quick brown fox jumps over the lazy dog. " * 91
letters = sorted(set(text))
columns, window = 8, 16
encoded = torch.tensor([letters.index(letter) for letter in text], device=devices[0])
streams = encoded[: len(encoded) // columns * columns].view(columns, -1).t()  # [time, batch]

torch.manual_seed(0)
net = BalancedDataParallel(2, LanguageModel(len(letters)), devices, dim=1).to(devices[0])
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)

for epoch in range(2):
    state = None
    for tokens, targets in zip(streams[:-1].split(window), streams[1:].split(window), strict=True):
        losses, state = net(tokens, targets, state)  # the state is [layers, batch, width]: it is cut and joined too
        loss = losses.mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
    print(f"epoch {epoch}: perplexity {loss.exp().item():.3f}")
