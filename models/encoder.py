"""A pretrained Hugging Face encoder under a classifier."""

import logging
from typing import Any

from torch import nn

log = logging.getLogger(__name__)


def encoder(name: str, classes: int, **settings: Any) -> nn.Module:
    """The model `name` for `classes` labels. `settings` replace entries of its configuration, such as dropout."""
    try:
        from transformers import AutoModelForSequenceClassification
    except ImportError:
        raise ValueError('model=encoder needs transformers: run pip install ".[text]" in the clone') from None
    theirs = logging.getLogger("transformers")
    level = theirs.level
    theirs.setLevel(logging.ERROR)  # its table of MISSING weights reads as a failure, and hides a real one
    try:
        loaded, found = AutoModelForSequenceClassification.from_pretrained(
            str(name),
            num_labels=classes,
            ignore_mismatched_sizes=True,  # a head for another number of classes is replaced
            trust_remote_code=False,
            output_loading_info=True,
            **settings,
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"model.name={name} cannot be loaded ({str(error).strip().splitlines()[0]}): name an encoder on "
            "huggingface.co or, without a network, a folder that holds one"
        ) from None
    finally:
        theirs.setLevel(level)
    _report(name, found, loaded.base_model_prefix)
    model: nn.Module = loaded
    return model.float().train()  # it comes in evaluation mode, and in the precision of its file


def _report(name: str, found: dict[str, Any], base: str) -> None:
    resized = (key if isinstance(key, str) else key[0] for key in found["mismatched_keys"])
    new = sorted({*found["missing_keys"], *resized})
    # Only a classifier uses the pooler, so many encoders are saved without one.
    if lost := [key for key in new if key.startswith(f"{base}.") and ".pooler." not in key]:
        log.warning(
            "%d of the encoder's own weights, such as %s, start at random: model.name=%s lacks them, or has them in "
            "another size. Check the name, and any +model.KEY that changes a size.",
            len(lost),
            lost[0],
            name,
        )
    else:
        head = "a new classifier" if new else "its own classifier, whose labels may be in another order than yours"
        log.info("Loaded %s with %s.", name, head)
