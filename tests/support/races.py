"""Training on simulated streams, to find those that race."""

from dataclasses import replace

from balanced import BalancedStep
from balanced.training.tasks import Classification
from tests.support import spies, stream_order


def races(scenario, devices, state_split=(1, 1, 1)):
    """The races in a user's loop, which works on device 0's own stream between the steps."""
    job = replace(scenario, sizes=(12, 3, 12))
    (model, batches), options = job.build(), {"accumulate": job.accumulate, "clip_norm": job.clip_norm}
    step = BalancedStep(model, Classification(), job.optimizer, devices, job.gpu0_bsz, split=job.split, **options)
    spies.place_state(step, state_split)
    stream_order.races.clear()
    for batch in batches:
        step([tensor.to(devices[0]) for tensor in batch]).item()
    step.load_state_dict(step.state_dict())
    step(batch)
    step.evaluate([batch])
    return stream_order.races
