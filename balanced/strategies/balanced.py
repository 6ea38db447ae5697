"""`balanced`: resident replicas, the loss inside each, and optimizer state spread over the devices."""

from balanced.engine.engine import Engine
from balanced.strategies.base import Setup, Strategy


def build(setup: Setup) -> Strategy:
    return Engine(
        setup.module,
        setup.loss_fn,
        setup.make_optimizer,
        setup.devices,
        setup.splitter,
        setup.update,
        batchnorm=setup.batchnorm,
        graphs=setup.graphs,
        shard_optimizer=setup.shard_optimizer is not False,
        recover=setup.recover,
        state_split=setup.state_split,
        left_alone=setup.left_alone,
    )
