"""CUDA graphs on the CPU. A capture records its ops and leaves no trace; a replay repeats them on the same tensors."""

import threading
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from balanced.engine import replica_set
from balanced.engine.cuda_graphs import code
from balanced.training import setup
from balanced.utils import torch_internals

_thread = threading.local()


def _raw(value):
    """The same memory, unknown to autograd."""
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, value)


class RecordedGraph:
    replays = 0

    def __init__(self):
        self.ops, self.overwritten = [], []

    def replay(self):
        RecordedGraph.replays += 1
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.ops:
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class Pool:
    id = 0, 1

    def __init__(self):
        self.live, self.graphs, self.used = weakref.WeakValueDictionary(), weakref.WeakSet(), False

    def snapshot(self):
        return [{"blocks": [{"address": address, "state": "active_allocated"} for address in self.live]}]


@contextmanager
def _using(pool, device):
    _thread.pool = pool
    try:
        yield
    finally:
        _thread.pool = None


def _call(func, args, kwargs):
    result = func(*args, **kwargs)
    if (pool := getattr(_thread, "pool", None)) and not any(each.alias_info for each in func._schema.returns):
        storages = [tensor.untyped_storage() for tensor in tree_leaves(result) if torch.is_tensor(tensor)]
        pool.live.update({storage.data_ptr(): storage for storage in storages})
    return result


class _Recorder(torch_internals.TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        """Or torch.compile would compile nothing under it."""
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, graph = kwargs or {}, getattr(_thread, "graph", None)
        if graph is None or func.is_view:
            return _call(func, args, kwargs)
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        changed = [arg for arg, form in zip(args, func._schema.arguments, strict=False) if form.is_write]
        changed += [kwargs[form.name] for form in func._schema.arguments if form.is_write and form.name in kwargs]
        graph.overwritten += [(tensor.data, tensor.detach().clone()) for tensor in tree_leaves(changed)]
        result = _call(func, args, kwargs)
        graph.ops.append(_raw((func, args, kwargs, result)))
        return result


@contextmanager
def _capturing(graph, pool, device):
    assert pool.graphs or not pool.used, "torch refuses a pool that has lost its last graph"
    pool.graphs.add(graph)
    pool.used, _thread.graph, compiled = True, graph, torch_internals.graphs_compiled()
    try:
        with _using(pool, device):
            yield
        assert torch_internals.graphs_compiled() == compiled, "the compiler cannot run in a capture"
    finally:
        _thread.graph = None
        for tensor, before in reversed(graph.overwritten):
            tensor.copy_(before)


@contextmanager
def graphs_on_the_cpu():
    if torch_internals.compiler_loaded():
        torch.compiler.reset()  # what another test compiled would put off captures while memory is measured
    cuda = {
        "CUDAGraph": RecordedGraph,
        "MemPool": Pool,
        "use_mem_pool": _using,
        "synchronize": lambda _: None,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.object(torch_internals, "capturing", _capturing))
        stack.enter_context(mock.patch.object(replica_set, "_CAPTURES_ON", "cpu"))
        stack.enter_context(mock.patch.object(code, "_LIBRARIES", code._LIBRARIES | {__name__}))  # no user's code
        stack.enter_context(torch_internals.dispatching([_Recorder()]))
        yield


def trainer_uses_graphs():
    """The trainer turns graphs off where there is no GPU. This turns them on again."""
    return mock.patch.object(
        setup, "make_setup", lambda *args, real=setup.make_setup: replace(real(*args), graphs=True)
    )
