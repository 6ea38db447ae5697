"""A pretrained Hugging Face encoder under a classifier."""

from typing import Any

from torch import nn


def encoder(name: str, classes: int, **settings: Any) -> nn.Module:
    """`settings` replace entries of the model's configuration, such as its dropout."""
    try:
        from transformers import AutoModelForSequenceClassification
    except ImportError:
        raise ValueError('model=encoder needs transformers: run pip install ".[text]" in the clone') from None
    try:
        model: nn.Module = AutoModelForSequenceClassification.from_pretrained(
            str(name),
            num_labels=classes,
            ignore_mismatched_sizes=True,  # a head for another number of classes is replaced
            trust_remote_code=False,
            **settings,
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"model.name={name} cannot be loaded ({str(error).strip().splitlines()[0]}): name an encoder on "
            "huggingface.co or, without a network, a folder that holds one"
        ) from None
    return model.float().train()  # it comes in evaluation mode, and in the precision of its file
