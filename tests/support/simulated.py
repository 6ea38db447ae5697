"""Devices `lazy:0`, `lazy:1`, ... that compute on the CPU but refuse to mix, as separate GPUs do.

It changes torch for the whole process, so use it in a child process only.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_FACTORIES = (aten.empty, aten.empty_strided, aten.zeros, aten.ones, aten.full, aten.arange, aten.scalar_tensor)
_registrations = []
callbacks = []  # each is told of every op


class Placed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        placed = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device=device, **layout)
        placed.untyped_storage().host = values.untyped_storage()  # on the storage, so that `.data =` carries it
        return placed

    def host(self):
        view = torch.empty(0, dtype=self.dtype)
        return view.set_(self.untyped_storage().host, self.storage_offset(), self.shape, self.stride())

    def tolist(self):
        return self.host().tolist()

    def data_ptr(self):
        return self.host().data_ptr()

    def __repr__(self):
        return f"{self.host()} on {self.device}"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _compute(func, args, kwargs or {})


def _one_device(func, operands):
    """As on CUDA, a CPU scalar may take part anywhere."""
    devices = {t.device for t in tree_leaves(operands) if isinstance(t, Placed) or (torch.is_tensor(t) and t.dim())}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got {sorted(map(str, devices))}")
    return next(iter(devices), None)


def _compute(func, args, kwargs):
    many = func.__name__.startswith("_foreach")
    if func in (aten.copy_.default, aten._foreach_copy_.default):
        places = [None]
    elif many:
        places = [_one_device(func, [a[i] if isinstance(a, list) else a for a in args]) for i in range(len(args[0]))]
    else:
        places = [_one_device(func, (args, kwargs))]
    if kwargs.get("device") is not None:
        places, kwargs = [kwargs["device"]], kwargs | {"device": torch.device("cpu")}
    originals = {}

    def lower(value):
        host = value.host() if isinstance(value, Placed) else value
        originals[id(host)] = value
        return host

    def lift(value, device):
        if not torch.is_tensor(value) or id(value) not in originals:
            return Placed(value, device) if torch.is_tensor(value) and device.type == "lazy" else value
        original = originals[id(value)]  # changed in place
        if isinstance(original, Placed) and (original.shape, original.stride()) != (value.shape, value.stride()):
            original.data = Placed(value, original.device)
        return original

    host_args, host_kwargs = tree_map(lower, (args, kwargs))
    result = func(*host_args, **host_kwargs)
    if many:
        result = result and [lift(value, device) for value, device in zip(result, places, strict=True)]
    else:
        result = tree_map(lambda value: lift(value, places[0]), result)
    for observe in callbacks:
        observe(func, args, kwargs, result)
    return result


def install(count):
    library = torch.library.Library("aten", "IMPL", "Lazy")
    _registrations.append(library)
    for factory in _FACTORIES:
        for op in (getattr(factory, name) for name in factory.overloads() if "names" not in name):
            if any(argument.name == "device" for argument in op._schema.arguments):
                library.impl(op, lambda *args, op=op, **kwargs: _compute(op, args, kwargs))
    library.impl("copy_", lambda target, source, *_: _compute(aten.copy_.default, (target, source), {}))
    torch.__future__.set_swap_module_params_on_conversion(True)  # or `Module.to` would untie weights
    return [torch.device("lazy", i) for i in range(count)]
