"""Whether a model and its task could be replayed as CUDA graphs, found ahead of a run and on any device."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from balanced.checks.additivity import traceless
from balanced.checks.rollback import Rollback
from balanced.core.metrics import LossFn, score
from balanced.engine.cuda_graphs.forms import hidden_in
from balanced.engine.cuda_graphs.policy import TRIES
from balanced.engine.cuda_graphs.transformers_path import transformers_told
from balanced.engine.cuda_graphs.watch import HabitError, PassWatch
from balanced.optim.update import Update
from balanced.utils import pytree
from balanced.whole_batch.features import without_the_loss
from balanced.whole_batch.loss import WholeBatchLoss


def find_habit(module: nn.Module, task: LossFn, batch: Any, update: Update) -> str | None:
    """What would keep passes on `batch` from being replayed, with its file and line. None if nothing would.

    It runs a few passes where `module` is, and undoes what they change. A run judges its own passes again.
    """
    if hidden := hidden_in(batch):
        return hidden
    if isinstance(task, WholeBatchLoss):  # whose `loss` stays eager
        task = partial(without_the_loss, task.forward)
    device, watches = next(module.parameters()).device, list[PassWatch]()
    with traceless(device), Rollback([*module.modules(), task], device).trial(0):
        try:
            while len(watches) <= TRIES and not (watches and watches[-1].clean):
                codes = watches[-1].codes if watches else {}
                capture_path = any(watch.needs_capture_path for watch in watches)
                watches.append(watch := PassWatch(module, task, codes, device, trial=True))
                loaded = pytree.map_tensors(lambda tensor: tensor.to(device, copy=True), batch)
                for weight in module.parameters():
                    weight.grad = None
                with suppress(HabitError), transformers_told(capture_path), watch.watching(), torch.enable_grad():
                    with update.autocast(device):
                        loss = score(task(module, loaded))[0]
                    with torch.autograd.set_multithreading_enabled(False):
                        update.backward(loss)
        finally:
            for watch in reversed(watches):
                watch.undo()
    return None if watches[-1].clean else watches[-1].objection
