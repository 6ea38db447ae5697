"""A recurrent language model."""

from torch import Tensor, nn


class LSTM(nn.Module):
    """Token ids [batch, tokens] to next-token logits [batch, tokens, vocab]."""

    # Not graph_safe: cuDNN keeps its dropout state outside torch's generators.

    def __init__(self, vocab: int, width: int = 128, layers: int = 1, dropout: float = 0.0, tied: bool = False):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.rnn = nn.LSTM(width, width, layers, batch_first=True, dropout=dropout if layers > 1 else 0.0)
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(width, vocab)
        if tied:
            self.embed.weight = self.head.weight

    def forward(self, ids: Tensor) -> Tensor:
        states, _ = self.rnn(self.drop(self.embed(ids)))  # [batch, tokens, width]
        logits: Tensor = self.head(self.drop(states))
        return logits
