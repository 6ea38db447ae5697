"""The jobs that the benchmarks run, as overrides of the ordinary configuration."""

from dataclasses import dataclass, replace

import torch
from hydra import compose, initialize_config_module
from torch.utils.data import Dataset

import balanced.cli.compose  # noqa: F401  (its resolvers)
from balanced.training.config import Config, parse
from benchmarks import foreign

STEPS = 200
_FINE_TUNING_RATE = "optimizer.lr=2e-5"


class Sequences(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    """A few hundred words that each predict another, so that the loss falls and a wrong gradient shows."""

    def __init__(self, vocab: int, context: int, count: int) -> None:
        self.vocab, self.context, self._count = vocab, context, count
        self._ids = torch.randint(min(vocab, 256), (4096, context), generator=torch.Generator().manual_seed(0))
        self._targets = (self._ids * 97 + 1) % vocab

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self._ids[index % 4096], self._targets[index % 4096]


class Pictures(Dataset[tuple[torch.Tensor, int]]):
    """Noise around one picture for each class."""

    classes = 10

    def __init__(self, side: int, count: int) -> None:
        noise = torch.randn(2010, 3, side, side, generator=torch.Generator().manual_seed(0))
        self._images, self._count = noise[10:] + 0.2 * noise[:10].repeat(200, 1, 1, 1), count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._images[index % 2000], index % 10


@dataclass(frozen=True)
class Workload:
    """A model, a synthetic dataset and a batch size."""

    settings: tuple[str, ...]
    data: dict[str, object]
    batch: int
    virtual_devices: int
    batchnorm: bool = False
    foreign: str | None = None  # a model of `benchmarks.foreign`, with the task there
    library: str = "torch"  # that it needs
    tolerance: float = 0.01  # of the loss check

    def config(self, *overrides: str) -> Config:
        """Its configuration, with more overrides."""
        settings = f"trainer.batch_size={self.batch}", "trainer.shuffle=false", "scheduler=none", "optimizer.lr=3e-4"
        with initialize_config_module("balanced.conf", version_base="1.3"):
            config = parse(compose("config", [*settings, *self.settings, *overrides]))
        if self.foreign:
            model = {"_target_": "benchmarks.foreign.model", "name": self.foreign}
            config = replace(config, model=model, task={"_target_": "benchmarks.foreign.task", "_partial_": True})
        size = config.trainer.batch_size
        return replace(config, data={"train": self.data | {"count": STEPS * size}, "val": self.data | {"count": size}})


def _language(vocab: int, width: int, layers: int, tokens: int, batch: int, devices: int) -> Workload:
    model = "model=transformer", f"model.width={width}", f"model.layers={layers}", f"model.heads={width // 64}"
    return Workload(
        model, {"_target_": "benchmarks.workloads.Sequences", "vocab": vocab, "context": tokens}, batch, devices
    )


def _resnet(width: int, stages: int, side: int, batch: int, devices: int) -> Workload:
    model = "model=resnet", f"model.width={width}", f"model.stages={stages}"
    return Workload(model, {"_target_": "benchmarks.workloads.Pictures", "side": side}, batch, devices, batchnorm=True)


def text_model(name: str, tokens: int, batch: int, devices: int = 4) -> Workload:
    """A transformers model of `benchmarks.foreign`."""
    data = {"_target_": "benchmarks.foreign.Tokens", "tokens": tokens, "causal": name in foreign.LLAMAS}
    return Workload((_FINE_TUNING_RATE,), data, batch, devices, foreign=name, library="transformers")


def _image_model(name: str, batch: int, batchnorm: bool = False) -> Workload:
    settings = _FINE_TUNING_RATE, "trainer.workers=4"  # or collating the images would take longer than a step
    return Workload(settings, {"_target_": "benchmarks.foreign.Images"}, batch, 4, batchnorm, name, "timm")


FULL = {
    "smollm_135m": text_model("smollm_135m", tokens=1024, batch=16),
    "bert_base": replace(text_model("bert_base", tokens=128, batch=64), tolerance=0.05),  # for other dropout masks
    "vit_base": _image_model("vit_base", batch=64),
    "resnet50": _image_model("resnet50", batch=128, batchnorm=True),
    "small": _language(vocab=256, width=256, layers=6, tokens=128, batch=64, devices=4),
    "wide_output": _language(vocab=32000, width=256, layers=12, tokens=64, batch=158, devices=6),
    "bert_size": _language(vocab=21128, width=768, layers=12, tokens=256, batch=64, devices=4),
    "resnet": _resnet(width=64, stages=4, side=32, batch=256, devices=4),
}
QUICK = {
    "wide_output": _language(vocab=1000, width=64, layers=1, tokens=64, batch=12, devices=2),
    "resnet": _resnet(width=4, stages=1, side=4, batch=16, devices=2),
}
