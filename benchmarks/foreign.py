"""Unchanged transformers and timm models at their published sizes, with random weights, and their data and task."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

_LLAMA_FIELDS = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size"
LLAMAS = {
    "smollm_135m": (576, 30, 9, 3, 1536, 49152),
    "qwen_500m": (896, 24, 14, 2, 4864, 151936),
    "llama_1b": (2048, 16, 32, 8, 8192, 128256),
    "llama_tiny": (32, 2, 2, 1, 64, 512),
}
TIMM = {"vit_base": "vit_base_patch16_224", "resnet50": "resnet50"}


def model(name: str) -> nn.Module:
    """One of `LLAMAS` or `TIMM`, or `bert_base`. None declares anything to the harness."""
    built: nn.Module
    if name in TIMM:
        import timm

        built = timm.create_model(TIMM[name])
        return built
    import transformers

    if name == "bert_base":
        built = transformers.BertForSequenceClassification(transformers.BertConfig())
    else:
        sizes = dict(zip(_LLAMA_FIELDS.split(), LLAMAS[name], strict=True))
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, use_cache=False)
        built = transformers.LlamaForCausalLM(config)
    return built


class Tokens(Dataset[tuple[Tensor, Any]]):
    """Random texts of one length. The target is the text itself if `causal`, and else one of two labels."""

    def __init__(self, tokens: int, count: int, causal: bool = True) -> None:
        self._ids = torch.randint(256, (256, tokens), generator=torch.Generator().manual_seed(0))
        self._count, self._causal = count, causal

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        ids = self._ids[index % len(self._ids)]
        return ids, ids if self._causal else index % 2


class Images(Dataset[tuple[Tensor, int]]):
    """Noise of ImageNet's size, with one of two labels."""

    def __init__(self, count: int) -> None:
        self._images, self._count = torch.randn(64, 3, 224, 224, generator=torch.Generator().manual_seed(0)), count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._images[index % len(self._images)], index % 2


def task(net: nn.Module, batch: Any) -> tuple[Tensor, int]:
    """What a user would write. A language model takes its own loss, of which DataParallel returns one per device."""
    inputs, targets = batch
    if targets.dim() == 2:
        count = targets[:, 1:].numel()
        return net(input_ids=inputs, labels=targets).loss.mean() * count, count
    output = net(inputs)
    logits = output if isinstance(output, Tensor) else output.logits
    return F.cross_entropy(logits, targets, reduction="sum"), len(targets)
