"""Summaries of values, small enough to compare replicas on the host or across processes."""

import math
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from balanced.replication.per_share import PerShare
from balanced.replication.values import ATOMS, CONTAINERS, closure_values, is_long, is_plain
from balanced.utils.tensors import corner

Checksum = tuple[tuple[int, ...], int, int]  # the shape and two sums
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CORNER, _DEPTH = 8, 6
_ROUNDING = {torch.float64: 1e-9, torch.float32: 1e-4}  # between kinds of hardware; lower precisions get 2e-2


class TensorDigest(NamedTuple):
    """What replicas compare of a tensor: its bits by checksum, or across hardware a sample within `rounding`."""

    checksum: Checksum
    corner: np.ndarray[Any, Any]  # the first few values on each axis
    rounding: float
    is_tensor: bool = True  # and not NumPy's


def _readable(tensor: Tensor) -> bool:
    ordinary = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return ordinary and tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta)


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, Checksum]:
    """Sums over each tensor's bits, which are the same on any device. It waits for the current stream."""
    sums: dict[torch.device, dict[str, list[Tensor]]] = {}
    for path, tensor in tensors.items():
        if _readable(tensor):
            flat = tensor.detach().resolve_conj().contiguous().as_strided([tensor.numel()], [1])
            bits = flat.view(_INTEGERS[min(flat.itemsize, 8)])
            # The first sum wraps around, so it can miss a doubling or a negation, and it ignores the order.
            sampled = bits.view(torch.uint8)[:: 3 if len(bits) < 2**10 else 251]
            own = [bits.sum(dtype=bits.dtype), sampled.sum()]
            sums.setdefault(tensor.device, {})[path] = own
    found: dict[str, Checksum] = {}
    for by_path in sums.values():
        values = iter(torch.stack([each for own in by_path.values() for each in own]).tolist())
        found |= {path: (tuple(tensors[path].shape), next(values), next(values)) for path in by_path}
    return found


def digest(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The data in a nested value, leaf by leaf. Modules, handles and code stand for themselves in each replica."""
    if type(value) in ATOMS:
        yield value if not isinstance(value, torch.device) else None
    elif isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        yield next(digest(torch.tensor(np.array(value), device="cpu")))._replace(is_tensor=False)
    elif type(value) is list and len(value) > _CORNER**2 and set(map(type, value)) <= {int, float}:  # such as a log
        yield from digest(np.array(value, dtype=float))
    elif isinstance(value, Tensor) and not isinstance(value, PerShare) and _readable(value):
        sample = corner(value, _CORNER).to("cpu", torch.complex128)
        rounding = _ROUNDING.get(value.dtype, 2e-2) if value.is_floating_point() else 0.0
        yield TensorDigest(checksums({"": value})[""], sample.resolve_conj().numpy(), rounding)
    else:
        yield type(value).__name__
        if depth and not isinstance(value, nn.Module | Tensor | RemovableHandle | type):
            for part in _parts(value):
                yield from digest(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list) and is_long(value):  # a log, which would make each step slower than the last
        return [len(value), *value[-_CORNER:]]
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, (*CONTAINERS, tuple)):
        return sorted(value, key=repr) if isinstance(value, set) else list(value)
    if isinstance(value, FunctionType):
        return [*(value.__defaults__ or ()), *closure_values(value)]
    return list(vars(value).values()) if is_plain(value) else []


def agree(a: list[Any], b: list[Any], same_hardware: bool) -> bool:
    """Whether two replicas' digests are of the same values."""
    return len(a) == len(b) and all(_leaves_agree(x, y, same_hardware) for x, y in zip(a, b, strict=True))


def _leaves_agree(a: Any, b: Any, same_hardware: bool) -> bool:
    if isinstance(a, float) and isinstance(b, float) and not same_hardware and math.isclose(a, b, rel_tol=1e-4):
        return True
    if not (isinstance(a, TensorDigest) and isinstance(b, TensorDigest)):
        return type(a) is type(b) and repr(a) == repr(b)
    if a.checksum == b.checksum or (same_hardware and a.checksum[0] == b.checksum[0]) or a.corner.ndim != b.corner.ndim:
        return a.checksum == b.checksum
    # A cache, such as a causal mask, has the size that its replica needed, and the same values as far as it goes.
    common = tuple(slice(min(pair)) for pair in zip(a.corner.shape, b.corner.shape, strict=True))
    x, y = a.corner[common], b.corner[common]
    largest = np.abs(x[np.isfinite(x)]).max(initial=0)
    return bool(np.allclose(x, y, rtol=0, atol=0 if same_hardware else a.rounding * largest, equal_nan=True))
