"""A pretrained Hugging Face causal language model, whole or under LoRA adapters."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import nn

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
log = logging.getLogger(__name__)


def causal_lm(
    name: str,
    lora: int | None = None,
    lora_alpha: float | None = None,
    lora_dropout: float = 0.0,
    lora_targets: str | list[str] = "all-linear",
    dtype: str = "float32",
    **settings: Any,
) -> nn.Module:
    """The model `name`, with adapters of rank `lora` if set. `settings` replace entries of its configuration."""
    if lora is not None and (type(lora) is not int or lora < 0):
        raise ValueError(f"model.lora={lora!r} must be the adapters' rank, such as 16, or null to train all weights")
    if dtype not in _DTYPES:
        raise ValueError(f"model.dtype={dtype!r} must be one of {', '.join(_DTYPES)}")
    if dtype != "float32" and not lora:
        raise ValueError(
            f"model.dtype={dtype} is for the frozen weights under model.lora, as most updates would round away: "
            "for mixed precision use trainer.precision=bf16"
        )
    adapters = _lora_config(lora, lora_alpha, lora_dropout, lora_targets) if lora else None
    model = _load(str(name), _DTYPES[dtype], settings)
    return (model if adapters is None else _with_adapters(model, adapters)).train()


def _load(name: str, dtype: torch.dtype, settings: dict[str, Any]) -> nn.Module:
    try:
        from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM
    except ImportError:
        raise ValueError('model=causal_lm needs transformers: run pip install ".[text]" in the clone') from None
    folder = Path(name).expanduser()
    source = str(folder.absolute()) if folder.is_dir() else name  # an adapter finds its base model by this
    if (folder / "adapter_config.json").exists():
        raise ValueError(
            f"model.name={name} holds an adapter: to train it further, name its base model, and set model.lora and "
            "init_from=RUN_FOLDER"
        )
    try:
        loaded = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, trust_remote_code=False, **settings)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"model.name={name} cannot be loaded ({str(error).strip().splitlines()[0]}): name a causal language model "
            "on huggingface.co or, without a network, a folder that holds one"
        ) from None
    if type(loaded.config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(loaded.config, "is_decoder", False):
        raise ValueError(
            f"model.name={name} is an encoder, which would see the tokens that it is to predict: name a causal "
            "language model, or use model=encoder"
        )
    model: nn.Module = loaded
    return model


def _lora_config(rank: int, alpha: float | None, dropout: float, targets: str | list[str]) -> Any:
    try:
        from peft import LoraConfig
    except ImportError:
        raise ValueError('model.lora needs peft: run pip install ".[lora]" in the clone') from None
    if alpha is not None and (type(alpha) not in (int, float) or alpha <= 0):
        raise ValueError(f"model.lora_alpha={alpha!r} must be a number above 0, or null for twice the rank")
    if type(dropout) not in (int, float) or not 0 <= dropout < 1:
        raise ValueError(f"model.lora_dropout={dropout!r} must be a number from 0 to below 1")
    if isinstance(targets, str) and targets.isidentifier():  # peft would take it for a pattern of the whole path
        targets = [targets]
    return LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=alpha or 2 * rank, lora_dropout=dropout, target_modules=targets
    )


def _with_adapters(base: nn.Module, config: Any) -> nn.Module:
    from peft import get_peft_model
    from transformers.pytorch_utils import Conv1D

    config.fan_in_fan_out = any(isinstance(layer, Conv1D) for layer in base.modules())  # GPT-2's are transposed
    layers = {path.rpartition(".")[2] for path, layer in base.named_modules() if isinstance(layer, nn.Linear | Conv1D)}
    targets, paths = config.target_modules, [f".{path}" for path, _ in base.named_modules()]
    for target in () if isinstance(targets, str) else sorted(targets):
        if not any(path.endswith(f".{target}") for path in paths):  # peft passes over it if another one fits
            raise ValueError(f"model.lora_targets names {target}, which is no layer: use {', '.join(sorted(layers))}")
    model: Any = get_peft_model(base, config)
    model.adapter_only = True  # the run's files then leave out the frozen weights
    log.info(
        "LoRA of rank %d trains %s of %s weights.", config.r, *map("{:,}".format, model.get_nb_trainable_parameters())
    )
    adapted: nn.Module = model
    return adapted
