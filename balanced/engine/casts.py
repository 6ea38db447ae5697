"""Autocast's cache of half-precision weights, which torch keeps for the whole process."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def own_casts() -> Iterator[None]:
    """A block that shares no cast weight with what runs outside it, as it would within a caller's autocast."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


def needs_cache(loss: Tensor) -> bool:
    """Whether the pass that gave `loss` used a cast weight twice, as a siamese model or an unrolled RNN does.

    Also if it ran compiled code, which would be compiled anew without the cache.
    """
    todo = [loss.grad_fn] if loss.grad_fn else []
    uses = Counter(todo)
    while todo:
        for node, _ in todo.pop().next_functions:
            if node is not None:
                uses[node] += 1
                todo += [node] * (uses[node] == 1)
    if any(node.name() == "CompiledFunctionBackward" for node in uses):
        return True
    casts = (node for node, count in uses.items() if count > 1 and node.name().startswith("ToCopyBackward"))
    return any(hasattr(cast.next_functions[0][0], "variable") for cast in casts)
