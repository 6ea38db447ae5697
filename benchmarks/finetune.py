"""`experiment=finetune` on texts of mixed length, beside a plain loop on one device that pads to the same lengths.

    python -m benchmarks.finetune [--quick] [OVERRIDE ...]

The model is BERT-base with random weights. The harness has four virtual devices, on the path for separate GPUs.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra import compose, initialize_config_module
from torch.utils.data import DataLoader

from balanced.comm.world import World
from balanced.core.devices import resolve_devices, synchronize
from balanced.training.build import build_parts
from balanced.training.callbacks.base import Callback, Run
from balanced.training.config import Config, parse
from balanced.training.layout import make_layout
from balanced.training.setup import prepared
from benchmarks import links
from benchmarks.contestants import fresh
from benchmarks.timing import Finished

_WORDS, _MEDIAN_WORDS, _SPREAD = 30000, 45, 0.55  # the longest of 32 texts then has 90 to 256 tokens
_WINDOW = 8


@dataclass
class _Clock(Callback):
    """Times every step from `first` to `last`, with the captures of lengths that are new by then."""

    devices: list[torch.device]
    first: int
    last: int
    marks: list[float] = field(default_factory=list)

    def on_step(self, run: Run) -> None:
        self.stepped(run.step)

    def stepped(self, step: int) -> None:
        if step >= self.first - 1 and (step - self.first + 1) % _WINDOW == 0:
            synchronize(self.devices)
            self.marks.append(time.perf_counter())
        if step == self.last:
            raise Finished

    def milliseconds(self) -> tuple[float, float]:
        """Per step: the mean of all steps, and the median of the windows."""
        windows = 1e3 * np.diff(self.marks) / _WINDOW
        return float(windows.mean()), statistics.median(windows)


def _write_inputs(folder: Path, texts: int, quick: bool) -> None:
    import transformers

    words = [f"w{number}" for number in range(_WORDS)]
    small: dict[str, Any] = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8} if quick else {}
    transformers.BertModel(transformers.BertConfig(**small)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 512}')
    dice = np.random.default_rng(0)
    lengths = dice.lognormal(np.log(_MEDIAN_WORDS), _SPREAD, texts).astype(int) + 1
    rows = (" ".join(words[word] for word in dice.integers(_WORDS, size=length)) for length in lengths)
    (folder / "texts.tsv").write_text("text\tlabel\n" + "".join(f"{row}\t{i % 2}\n" for i, row in enumerate(rows)))


def _plain_loop(config: Config, clock: _Clock) -> None:
    parts, device = build_parts(config), clock.devices[0]
    dataset: Any = parts.train.dataset
    model, on_gpu = parts.model.to(device), device.type == "cuda"
    optimizer = torch.optim.AdamW(model.parameters(), config.optimizer["lr"], fused=on_gpu)

    # With any length, the plain loop would wait for cuDNN to plan its attention for each.
    def collate(samples: list[tuple[str, int]]) -> dict[str, torch.Tensor]:
        texts, labels = map(list, zip(*samples, strict=True))
        inputs = dataset.tokenizer(
            texts, padding=True, pad_to_multiple_of=32, truncation=True, max_length=256, return_tensors="pt"
        )
        return {**inputs, "labels": torch.tensor(labels)}

    loader = DataLoader(dataset, config.trainer.batch_size, shuffle=True, collate_fn=collate, pin_memory=on_gpu)
    for step, batch in enumerate(loader, 1):
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = model(**{key: value.to(device, non_blocking=True) for key, value in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.stepped(step)


def _harness(config: Config, clock: _Clock, folder: Path) -> None:
    layout, _ = make_layout(config, clock.devices)
    with links.packed(), prepared(config, layout, World(), folder) as trainer:
        trainer.callbacks.add("benchmark", clock)
        try:
            trainer.fit()
        finally:
            print(f"graphs: {trainer.facts['graphs']}, {trainer.facts.get('graphs_reason')}")


def main() -> None:
    """Print both times and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="a tiny model and a few steps, to try it out")
    parser.add_argument("overrides", nargs="*", help="settings of the harness, such as parallel.graphs=false")
    options = parser.parse_args()
    devices = resolve_devices(1) * 4
    first, last = (2, _WINDOW + 1) if options.quick else (33, 200)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_inputs(folder, 40 * (last + 1), options.quick)
        settings = ["experiment=finetune", f"model.name={folder}", f"data.path={folder / 'texts.tsv'}"]
        settings += [f"trainer.precision={'bf16' if devices[0].type == 'cuda' else 'fp32'}", *options.overrides]
        with initialize_config_module("balanced.conf", version_base="1.3"):
            config = parse(compose("config", settings))
        plain, ours = _Clock(devices, first, last), _Clock(devices, first, last)
        with suppress(Finished):
            _plain_loop(config, plain)
        print(f"one device: {plain.milliseconds()[0]:.1f} ms per step", flush=True)
        fresh(devices)
        with suppress(Finished):
            _harness(config, ours, folder)
    print(f"ms per step, steps {first} to {last}   one device   balanced (virtual)   ratio")
    for label, theirs, own in zip(
        ("mean", "median of windows"), plain.milliseconds(), ours.milliseconds(), strict=True
    ):
        print(f"{label:<30}{theirs:>10.1f}{own:>21.1f}{own / theirs:>8.2f}")
    print("balanced's windows:", *(f"{each:.0f}" for each in 1e3 * np.diff(ours.marks) / _WINDOW))


if __name__ == "__main__":
    main()
