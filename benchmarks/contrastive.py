"""What a `WholeBatchLoss` costs beside an ordinary loss, and each device's memory at a large batch."""

import argparse
import importlib.util
import logging
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from balanced.comm.world import World
from balanced.core.devices import CPU, all_gpus, hardware_name, is_virtual
from balanced.training.contrastive import Contrastive
from benchmarks import links, product
from benchmarks.contestants import fresh
from benchmarks.timing import Finished, Result, Stopwatch
from benchmarks.workloads import Workload

_DEVICES, _MICRO_BATCHES = 4, 4
_RATIOS = [("one pass", "ordinary"), ("two passes", "ordinary"), ("two passes", "ordinary, accumulated")]
_PEER = "sentence-transformers"
Side = dict[str, Tensor]


@dataclass(frozen=True)
class Size:
    """A BERT encoder, and the batches that it is timed and measured on."""

    vocab: int
    width: int
    layers: int
    tokens: int
    timed_batch: int
    large_batch: int
    memory_limit: str


MINILM = Size(vocab=30522, width=384, layers=6, tokens=64, timed_batch=1024, large_batch=16384, memory_limit="8GiB")
TINY = Size(vocab=100, width=32, layers=1, tokens=4, timed_batch=32, large_batch=64, memory_limit="1GiB")


class Pairs(Dataset[tuple[Side, Side]]):
    """Random tokens, and the same in reverse."""

    def __init__(self, vocab: int, tokens: int, count: int) -> None:
        self._ids = torch.randint(vocab, (2**14, tokens), generator=torch.Generator().manual_seed(0))
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Side, Side]:
        ids = self._ids[index % len(self._ids)]
        return {"input_ids": ids}, {"input_ids": ids.flip(0)}


def encoder(vocab: int, width: int, layers: int) -> nn.Module:
    """transformers' BERT, with random weights."""
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 32}
    config = AutoConfig.for_model("bert", vocab_size=vocab, num_hidden_layers=layers, **sizes)
    model: nn.Module = AutoModel.from_config(config, add_pooling_layer=False)
    return model


def ordinary() -> Callable[..., Any]:
    """The same loss as a plain function, so that each shard has only its own negatives."""
    return partial(Contrastive())


class _MeanPooled(nn.Module):
    """An encoder as a module of sentence-transformers."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, side: Side) -> Side:
        return {"sentence_embedding": self.model(input_ids=side["input_ids"]).last_hidden_state.mean(1)}


def _cached_loss(size: Size, device: torch.device, watch: Stopwatch) -> Result:
    """The peer on one device, in mini-batches as large as our micro-batches, on a batch that is there already."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss

    model = SentenceTransformer(modules=[_MeanPooled(encoder(size.vocab, size.width, size.layers))], device=device)
    rows = size.timed_batch // _MICRO_BATCHES
    loss_fn = CachedMultipleNegativesRankingLoss(model.train(), mini_batch_size=rows)
    optimizer, pairs = torch.optim.AdamW(model.parameters(), fused=True), Pairs(size.vocab, size.tokens, 0)
    sides = default_collate([pairs[index] for index in range(size.timed_batch)])
    sides = [{key: value.to(device) for key, value in side.items()} for side in sides]
    with suppress(Finished):
        for step in count(1):
            with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False):
                loss_fn(sides, None).backward()  # its second pass runs inside the backward pass
            optimizer.step()
            optimizer.zero_grad()
            watch.stepped(step)
    return watch.result()


def _workload(size: Size, batch: int, device: torch.device) -> Workload:
    model = f"_target_:benchmarks.contrastive.encoder,vocab:{size.vocab},width:{size.width},layers:{size.layers}"
    precision = f"trainer.precision={'bf16' if device.type == 'cuda' else 'fp32'}"
    data = {"_target_": "benchmarks.contrastive.Pairs", "vocab": size.vocab, "tokens": size.tokens}
    return Workload(("~model", f"+model={{{model}}}", precision, "trainer.check=false"), data, batch, _DEVICES)


def speed(size: Size, devices: list[torch.device], rounds: int) -> None:
    """Step times. The contestants take turns, against a host's changing speed."""
    workload = _workload(size, size.timed_batch, devices[0])
    plain = "~task", "+task={_target_:benchmarks.contrastive.ordinary}"
    accumulated = f"trainer.accumulate={_MICRO_BATCHES}"
    settings = {
        "ordinary": plain,
        "ordinary, accumulated": (*plain, accumulated),
        "one pass": ("task=contrastive",),
        "two passes": ("task=contrastive", accumulated),
    }
    contestants: dict[str, Callable[[Stopwatch], Result]] = {
        label: partial(product.timed, workload.config(*own), devices, world=World()) for label, own in settings.items()
    }
    ratios = list(_RATIOS)
    if importlib.util.find_spec("sentence_transformers"):
        contestants[_PEER] = partial(_cached_loss, size, devices[0])
        ratios.append(("two passes", _PEER))
    else:
        print(f"Left out: {_PEER} (pip install {_PEER})")
    times: dict[str, list[float]] = {label: [] for label in contestants}
    for label in list(contestants) * rounds:
        fresh(devices)
        # Steps 17 to 29 lie between two that a memory meter watches.
        watch = Stopwatch(devices, None, start=3 if label == _PEER else 17, window=4, seconds=0)
        with links.threads():
            times[label].append(contestants[label](watch).step_ms)
        print(f"{label:24}{times[label][-1]:10.2f} ms a step of {size.timed_batch:,} pairs", flush=True)
    for a, b in ratios:
        ratio = statistics.median(x / y for x, y in zip(times[a], times[b], strict=True))
        print(f"  time of {a} over {b}: {ratio:.2f}")


def peaks(size: Size, devices: list[torch.device]) -> list[int]:
    """Each device's peak bytes at the large batch, with the split and the micro-batches that the planner picks."""
    fresh(devices)
    settings = "task=contrastive", "parallel.gpu0_bsz=auto", f"parallel.memory_limit={size.memory_limit}"
    return product.peaks(_workload(size, size.large_batch, devices[0]).config(*settings), devices)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.contrastive", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tiny model on the CPU, to show that it runs")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contestant takes")
    parser.add_argument("--no-memory", action="store_true", help="leave out the large batch, which needs 32 GiB")
    options = parser.parse_args(arguments)
    quick = options.quick
    if not (gpus := [CPU] if quick else all_gpus()):
        parser.error("there is no GPU: use --quick")
    logging.getLogger("balanced").setLevel(logging.WARNING)
    size, devices = TINY if quick else MINILM, gpus[:_DEVICES] if len(gpus) >= _DEVICES else gpus[:1] * _DEVICES
    kind = "virtual devices" if is_virtual(devices) else "separate GPUs"
    print(f"{len(devices)} {kind} on {hardware_name(devices[0])}, torch {torch.__version__}")
    speed(size, devices, 1 if quick else options.rounds)
    if options.no_memory:
        return
    mib = " ".join(f"{peak / 2**20:,.1f}" for peak in peaks(size, devices))
    print(f"peaks with {size.large_batch:,} pairs a step, under a limit of {size.memory_limit}: {mib} MiB")


if __name__ == "__main__":
    main()
