"""Text for language models."""

import re
from collections import Counter
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

IGNORED = -100
_WORD = re.compile(r"\w+|[^\w\s]")


class Windows(TensorDataset):
    """Runs of `context` tokens, each with the next tokens as targets. Every tenth run is in `val`."""

    def __init__(self, tokens: Sequence[str], part: str, context: int) -> None:
        if part not in ("train", "val"):
            raise ValueError(f"part={part!r} must be train or val")
        if not isinstance(context, int) or context < 1:
            raise ValueError(f"context={context!r} must be a whole number of 1 or more")
        index = {token: i for i, (token, _) in enumerate(Counter(tokens).most_common())}
        self.vocab, self.context = len(index), context
        ids = torch.tensor([index[token] for token in tokens])
        padding = (0, -(len(ids) - 1) % context)  # the last run is padded, so that no token is dropped
        inputs = F.pad(ids[:-1], padding).view(-1, context)
        targets = F.pad(ids[1:], padding, value=IGNORED).view(-1, context)
        chosen = (torch.arange(len(inputs)) % 10 == 9) == (part == "val")
        super().__init__(inputs[chosen], targets[chosen])


def pydoc(part: str, context: int = 64) -> Windows:
    """The language reference that ships with Python, by words. It varies a little between Python versions."""
    from pydoc_data.topics import topics

    # Some topics repeat others' paragraphs, which would leak into validation.
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    return Windows(_WORD.findall("\n".join(paragraphs)), part, context)
