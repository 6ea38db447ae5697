"""The five ways to take a step. The training loop sees only `base.Strategy`."""

from collections.abc import Callable

from balanced.strategies import balanced, balanced_gather, dp, single
from balanced.strategies.base import Setup, Strategy
from balanced.strategies.ddp.strategy import DdpStrategy

BUILDERS: dict[str, Callable[[Setup], Strategy]] = {
    "single": single.build,
    "dp": dp.build,
    "balanced_gather": balanced_gather.build,
    "balanced": balanced.build,
    "ddp": DdpStrategy,
}
