"""The strategies by name. utils/capabilities.py says what each can do."""

from collections.abc import Callable

from balanced.base_strategy import Setup, Strategy
from balanced.engine.engine import Engine
from balanced.strategies import dp
from balanced.strategies.balanced_gather import GatherStrategy
from balanced.strategies.ddp.strategy import DdpStrategy
from balanced.strategies.main_device import MainDeviceStrategy


def _fsdp(setup: Setup) -> Strategy:
    from balanced.strategies.fsdp.strategy import FsdpStrategy  # torch's FSDP and DTensor take a second to import

    return FsdpStrategy(setup)


BUILDERS: dict[str, Callable[[Setup], Strategy]] = {
    "single": MainDeviceStrategy,
    "dp": dp.build,
    "balanced_gather": GatherStrategy,
    "balanced": Engine,
    "ddp": DdpStrategy,
    "fsdp": _fsdp,
}
