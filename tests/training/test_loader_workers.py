"""Loader workers end with their run."""

import gc
import multiprocessing

from tests.support.planted import job


def test_no_worker_waits_for_the_garbage_collector(train):
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        assert train(*job("parallel=single", "trainer.workers=1", "trainer.max_steps=2")).summary["steps"] == 2
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()
