"""Data-parallel training in which any split trains as one device would."""

from pathlib import Path

from balanced.batch import along, whole
from balanced.step.step import BalancedStep
from balanced.wrapper import BalancedDataParallel

__all__ = ["BalancedDataParallel", "BalancedStep", "along", "whole"]

# A wheel holds conf/, models/ and data/ inside this package. In a clone they stand beside it.
if not (Path(__file__).parent / "conf").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
