"""`task=contrastive`: symmetric InfoNCE over pairs, with the rest of the batch as negatives."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from balanced.replication.sync_batchnorm.moments import widened
from balanced.training.task_parts import call, shape_of
from balanced.utils.errors import RunError
from balanced.whole_batch.loss import WholeBatchLoss

_MOST_LOGITS = 2**25  # held at once: 128 MiB in fp32
_SAMPLES = (
    "task=contrastive needs samples that are pairs of inputs, (a, b), or dicts for a model that returns image_embeds "
    "and text_embeds, but got {}. Change the data, or give a balanced.WholeBatchLoss of your own as the task."
)
Pair = tuple[Tensor, Tensor]


class Contrastive(WholeBatchLoss):
    """Cross-entropy of each sample's partner among all of the batch, by cosine similarity, in both directions.

    A model with a `logit_scale`, as CLIP has, learns its temperature: that is the logarithm of its inverse.
    """

    graph_safe = True

    def __init__(self, temperature: float = 0.05) -> None:
        if isinstance(temperature, bool) or not isinstance(temperature, int | float) or not temperature > 0:
            raise ValueError(f"task.temperature={temperature!r} must be a number above 0")
        super().__init__(self.embed, self.info_nce)
        self.temperature = temperature

    def embed(self, model: nn.Module, batch: Any) -> Pair:
        """The embeddings [rows, width] of the pairs' two sides, of length 1 and in at least fp32."""
        a, b = _both_sides(model, batch)
        if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.dim() == 2 and a.shape == b.shape):
            raise RunError(
                f"task=contrastive needs an embedding [rows, width] for each side of a pair, but the model gave "
                f"{shape_of(a)} and {shape_of(b)}. Pool its outputs, and project them to one width."
            )
        return F.normalize(widened(a), dim=1), F.normalize(widened(b), dim=1)

    def info_nce(self, model: nn.Module, features: Pair) -> tuple[Tensor, int, dict[str, Tensor]]:
        """The summed loss, the pairs, and how many found their partner: each the mean of the two directions."""
        (a, b), learned = features, getattr(model, "logit_scale", None)
        scale = learned.exp().to(a.dtype) if isinstance(learned, Tensor) else 1 / self.temperature
        with torch.autocast(a.device.type, enabled=False):  # a similarity in bf16, times 100, is off by up to 0.4
            loss, found = torch.stack([_retrieval(scale * a, b), _retrieval(scale * b, a)]).mean(0)
        return loss, len(a), {"accuracy": found}

    def metric_inputs(self, model: nn.Module, batch: Any) -> Pair:
        """The two sides' embeddings."""
        return self.embed(model, batch)

    def predict(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Each pair's cosine `similarity`, and the embeddings of its `first` and `second` side."""
        a, b = self.embed(model, batch)
        return {"similarity": (a * b).sum(1), "first": a, "second": b}


def _retrieval(queries: Tensor, keys: Tensor) -> Tensor:
    """The summed loss and the count of right answers. Many logits are made in chunks, and again in backward."""
    rows = max(_MOST_LOGITS // len(keys), 1)
    if rows >= len(queries):
        return _chunk(queries, keys, 0)
    chunks = zip(queries.split(rows), range(0, len(queries), rows), strict=True)
    parts = [checkpoint(_chunk, q, keys, start, use_reentrant=False, preserve_rng_state=False) for q, start in chunks]
    return torch.stack(parts).sum(0)


def _chunk(queries: Tensor, keys: Tensor, start: int) -> Tensor:
    logits, targets = queries @ keys.T, torch.arange(start, start + len(queries), device=queries.device)
    loss = F.cross_entropy(logits, targets, reduction="sum")
    return torch.stack([loss, (logits.argmax(1) == targets).sum().to(loss.dtype)])


def _both_sides(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return _two_outputs(model(**batch))
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        parts = f"{len(batch)} parts" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
        raise RunError(_SAMPLES.format(parts))
    if _takes_two_inputs(model):
        return _two_outputs(model(*batch))
    first, second = batch
    if isinstance(second, Tensor) and second.dim() == 1 and not (isinstance(first, Tensor) and first.dim() == 1):
        raise RunError(_SAMPLES.format("an input and a label"))
    return [_pooled(call(model, side), side) for side in batch]


def _takes_two_inputs(model: nn.Module) -> bool:
    if schema := getattr(model.forward, "schema", None):  # TorchScript's has no signature
        return sum(not argument.has_default_value() for argument in schema.arguments[1:]) == 2
    parameters = inspect.signature(model.forward).parameters.values()
    return sum(p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) == 2


def _two_outputs(output: Any) -> Any:
    if isinstance(output, Mapping) and {"image_embeds", "text_embeds"} <= output.keys():
        return output["image_embeds"], output["text_embeds"]
    if isinstance(output, tuple | list) and len(output) == 2:
        return output
    raise RunError(
        "task=contrastive gave the model both sides of the pairs, so it must return their two embeddings, or "
        f"image_embeds and text_embeds, but it returned {shape_of(output)}. For one encoder, give samples as (a, b)."
    )


def _pooled(output: Any, inputs: Any) -> Any:
    """Of a transformers output, the mean over the tokens that are no padding, or else the `logits`."""
    if not isinstance(output, Mapping):
        return output
    if (tokens := output.get("last_hidden_state")) is None or tokens.dim() != 3:
        return output.get("logits", output)
    if not isinstance(inputs, Mapping) or (mask := inputs.get("attention_mask")) is None:
        return widened(tokens).mean(1)
    return (widened(tokens) * mask.unsqueeze(2)).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
