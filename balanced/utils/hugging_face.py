"""Loading a Hugging Face tokenizer."""

import logging
from typing import Any


def load_tokenizer(name: str, needed_by: str) -> Any:
    """The tokenizer in a folder or on huggingface.co. Code that comes with it is never run."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ValueError(f'{needed_by} needs transformers: run pip install ".[text]" in the clone') from None
    for client in "httpx", "httpx2":  # Hydra would print each of the hub's requests
        logging.getLogger(client).setLevel(logging.WARNING)
    try:
        return AutoTokenizer.from_pretrained(str(name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"the tokenizer of {name} cannot be loaded ({str(error).strip().splitlines()[0]}): set model.name to "
            "a model on huggingface.co or, without a network, to a folder that holds one"
        ) from None
