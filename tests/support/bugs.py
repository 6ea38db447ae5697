"""Faults to plant in the product or the machine, to show that a check finds them or that a run survives them.

Each is a context manager. Tests name the fault, and only this module knows where it goes.
"""

from contextlib import contextmanager
from unittest import mock

import torch

from balanced.comm import buckets
from balanced.launch import link_test
from balanced.training.trainer import Trainer

# Calls that make one CUDA stream wait for another. Without any one of them two streams race.
STEP_WAITS = (
    "engine.engine.fork",
    "engine.engine.barrier",
    "engine.engine.join",
    "optim.update.fork",
    "comm.buckets.wait_for",
)
WRAPPER_WAITS = (
    "comm.copy.wait_for",
    "comm.collectives.barrier",
    "replication.sync_batchnorm.joint.fork",
    "replication.sync_batchnorm.joint.join",
)


def without(wait):
    return mock.patch(f"balanced.{wait}")


def buckets_ignore_ready_events():
    return mock.patch.object(buckets, "wait_for", lambda a, b, event=None, f=buckets.wait_for: event or f(a, b))


def no_write_audits():
    """An audit has barriers of its own, which would hide a missing wait."""
    return mock.patch("balanced.replication.writes.audit.AuditSchedule.due", return_value=False)


def inputs_stay_on(device):
    return mock.patch("balanced.core.devices.DeviceStream.load", lambda self, tensor: tensor.to(device))


def devices_seem_to_share_memory():
    return mock.patch("balanced.core.devices.DeviceStream.apart_from", lambda self, other: False)


def replicas_stay_on_device_0():
    return mock.patch("balanced.engine.replica.copies", lambda tensors, *_: [t.detach().clone() for t in tensors])


def collectives_move_nothing():
    return mock.patch("balanced.comm.collectives.fetch", lambda tensor, source, target: tensor)


def every_optimizer_is_sharded():
    return mock.patch("balanced.engine.sharded_optimizer.is_per_tensor", lambda optimizer: True)


def replicas_miss_new_weights():
    return mock.patch("balanced.engine.grad_sync.GradientSync.broadcast", lambda self: None)


def every_device_runs_the_whole_batch():
    return mock.patch("balanced.engine.microbatches.cut", lambda batch, *_: batch)


def updating_replicas_raises(error):
    return mock.patch("balanced.engine.coherence.copy_entries", side_effect=error)


def weights_keep_their_loaded_dtype():
    """As in the first release."""
    return mock.patch("balanced.training.build._upcast", lambda model, node: None)


def trainer_raises(error, after_steps):
    def step(trainer, *batch, real=Trainer._step):
        if trainer.progress.step == after_steps:
            raise error
        real(trainer, *batch)

    return mock.patch.object(Trainer, "_step", step)


def evaluation_is_interrupted():
    return mock.patch.object(Trainer, "_evaluate", lambda trainer: False)


def link_delivers(spoil):
    """A copy between devices arrives as `spoil(tensor)`."""
    return mock.patch.object(link_test, "_copy", lambda tensor, device: spoil(tensor))


@contextmanager
def link_of_the_cpu_delivers_zeros():
    """A run takes the CPU for two devices, with a broken link between them."""
    with (
        mock.patch.object(link_test, "permutations", lambda devices, _: [(*devices, *devices)]),
        link_delivers(torch.zeros_like),
    ):
        yield
