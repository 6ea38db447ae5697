"""Finding the repeated blocks of other people's models, and of ours."""

import re

import pytest
import torch
from torch import nn

from balanced.memory.blocks import repeated_blocks
from models.mlp import MLP
from models.resnet import ResNet
from models.transformer import Transformer
from tests.support.stacks import Block


def assert_blocks(build, pattern, count):
    with torch.device("meta"):
        names = list(repeated_blocks(build()))
    assert len(names) == count and all(re.fullmatch(pattern, name) for name in names), names


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 4), nn.ModuleList(Block() for _ in range(4))


def levels():
    return nn.ModuleDict({"down": nn.Sequential(nn.Linear(2, 2), nn.ReLU()), "up": nn.Sequential(nn.Linear(2, 2))})


@pytest.mark.parametrize(
    ("build", "pattern", "count"),
    [
        (lambda: Transformer(9, 4, layers=3), r"blocks\.\d", 3),
        (lambda: ResNet([3, 8, 8], 2), r"[2-9]", 8),
        (lambda: MLP([4], 2, layers=5), "", 0),
        (lambda: nn.Transformer(8, 2, 2, 3, 8, batch_first=True), r"(en|de)coder\.layers\.\d", 5),
        (lambda: nn.Sequential(Mixture(), Mixture()), r"\d", 2),
        (lambda: nn.ModuleList(nn.ModuleList([Block(), Mixture()]) for _ in range(2)), r"\d\.\d", 4),
        (levels, "down|up", 2),
    ],
)
def test_blocks_of_plain_torch(build, pattern, count):
    assert_blocks(build, pattern, count)


@pytest.mark.parametrize(
    ("name", "pattern", "count"),
    [
        ("Llama", r"layers\.\d+", 32),
        ("Bert", r"encoder\.layer\.\d+", 12),
        ("T5", r"(en|de)coder\.block\.\d", 12),
        ("GPT2", r"h\.\d+", 12),
    ],
)
def test_blocks_of_transformers(name, pattern, count):
    transformers = pytest.importorskip("transformers")
    assert_blocks(
        lambda: getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")()), pattern, count
    )


@pytest.mark.parametrize(
    ("library", "name", "pattern", "count"),
    [
        ("timm", "vit_tiny_patch16_224", r"blocks\.\d+", 12),
        ("timm", "resnet50", r"layer\d\.\d", 16),
        ("timm", "swin_tiny_patch4_window7_224", r"layers\.\d\.blocks\.\d", 12),
        ("timm", "convnext_tiny", r"stages\.\d\.blocks\.\d", 18),
        ("torchvision", "vit_b_16", r"encoder\.layers\.encoder_layer_\d+", 12),
        ("torchvision", "resnet18", r"layer\d\.\d", 8),
        ("torchvision", "swin_t", r"features\.[1357]\.\d|features\.[246]", 15),
        ("torchvision", "densenet121", r"features\.denseblock\d\.denselayer\d+", 58),
        ("torchvision", "efficientnet_b0", r"features\.\d\.\d", 16),
    ],
)
def test_blocks_of_vision_models(library, name, pattern, count):
    library = pytest.importorskip(library)
    assert_blocks(lambda: (getattr(library, "create_model", None) or library.models.get_model)(name), pattern, count)
