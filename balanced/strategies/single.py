"""`single`: one device. The reference for all the others."""

from balanced.strategies.base import Setup, Strategy
from balanced.strategies.main_device import Central


def build(setup: Setup) -> Strategy:
    return Central(setup, lambda shares: setup.module)
