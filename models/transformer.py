"""A causal transformer language model."""

import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """Causal self-attention and a feed-forward network, each after its LayerNorm."""

    def __init__(self, width: int, heads: int, dropout: float):
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, x: Tensor) -> Tensor:
        batch, tokens, width = x.shape
        packed = self.project(x).view(batch, tokens, 3, self.heads, width // self.heads)
        query, key, value = (part.transpose(1, 2) for part in packed.unbind(2))  # [batch, heads, tokens, head width]
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).reshape(batch, tokens, width))
        result: Tensor = x + self.feed(x)
        return result


class Transformer(nn.Module):
    """Token ids [batch, tokens] to next-token logits [batch, tokens, vocab], with learned positions."""

    graph_safe = True

    def __init__(
        self,
        vocab: int,
        context: int,
        width: int = 128,
        layers: int = 2,
        heads: int = 2,
        dropout: float = 0.0,
        tied: bool = False,
    ):
        super().__init__()
        if width % heads:
            raise ValueError(f"width={width} must be a multiple of heads={heads}")
        self.words, self.places = nn.Embedding(vocab, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocab, bias=False)
        for table in self.words, self.places:
            nn.init.normal_(table.weight, std=0.02)
        if tied:
            self.head.weight = self.words.weight

    def before_head(self, ids: Tensor) -> Tensor:
        """The features [batch, tokens, width] for `head`."""
        x = self.words(ids) + self.places.weight[: ids.size(1)]  # [batch, tokens, width]
        features: Tensor = self.norm(self.blocks(x))
        return features

    def forward(self, ids: Tensor) -> Tensor:
        logits: Tensor = self.head(self.before_head(ids))
        return logits
