"""`single`: one device. The reference for all the others."""

from balanced.strategies.base import Setup, Strategy
from balanced.strategies.main_device import MainDeviceStrategy


def build(setup: Setup) -> Strategy:
    return MainDeviceStrategy(setup, lambda shares: setup.module)
