"""Data-parallel training in which any split trains as one device would."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from balanced.core.batch import along, whole
    from balanced.step import BalancedStep
    from balanced.whole_batch.loss import WholeBatchLoss
    from balanced.wrapper import BalancedDataParallel

__all__ = ["BalancedDataParallel", "BalancedStep", "WholeBatchLoss", "along", "whole"]
_HOMES = {
    "BalancedDataParallel": "wrapper",
    "BalancedStep": "step",
    "WholeBatchLoss": "whole_batch.loss",
    "along": "core.batch",
    "whole": "core.batch",
}

# A wheel holds conf/, models/ and data/ inside this package. In a clone they stand beside it.
if not (Path(__file__).parent / "conf" / "config.yaml").exists():
    __path__.append(str(Path(__file__).parent.parent))


def __getattr__(name: str) -> Any:
    """Imported on first use, so that commands which need no torch start at once."""
    if name not in _HOMES:
        raise AttributeError(f"module 'balanced' has no attribute {name!r}")
    return getattr(importlib.import_module(f"balanced.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
