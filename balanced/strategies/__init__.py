"""The five ways to take a step. The training loop sees only `base.Strategy`."""

from collections.abc import Callable

from balanced.strategies import balanced, balanced_gather, ddp, dp, single
from balanced.strategies.base import Setup, Strategy

BUILDERS: dict[str, Callable[[Setup], Strategy]] = {
    "single": single.build,
    "dp": dp.build,
    "balanced_gather": balanced_gather.build,
    "balanced": balanced.build,
    "ddp": ddp.Distributed,
}
