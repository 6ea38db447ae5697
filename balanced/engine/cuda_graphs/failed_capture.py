"""What follows a capture that failed."""

from contextlib import suppress

import torch

from balanced.engine.cuda_graphs.code import raised_at
from balanced.utils import torch_internals
from balanced.utils.errors import first_line

_ended: list[object] = []  # torch aborts if a pool is freed while another is in use


def cannot_capture(error: BaseException) -> str:
    """What to say of the error that ended a capture."""
    while error.__context__ is not None and not isinstance(error, torch.OutOfMemoryError):
        error = error.__context__  # ending a spoilt capture raises again
    if isinstance(error, torch.OutOfMemoryError):
        return "a capture ran out of memory"
    cause = ": ".join(filter(None, [raised_at(error), first_line(error)]))
    return f"the model cannot be captured ({cause}). Nothing in it may make the host wait, as .item() does"


def end_capture(device: torch.device) -> None:
    """After a capture that CUDA gave up, torch's generator refuses to draw until another one has ended well."""
    pool, graph = torch.cuda.MemPool(), torch.cuda.CUDAGraph()
    with suppress(RuntimeError):  # CUDA reports that capture's error once more
        torch.zeros(1, device=device)
    with torch_internals.capturing(graph, pool, device):
        torch.zeros(1, device=device)
    _ended.append((graph, pool))
