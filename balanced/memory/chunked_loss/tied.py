"""The gradient of an output layer whose weight is also the input embedding's.

Autograd would hold the output layer's part until the embedding's arrives, at the very end of the backward pass. Beside
the gradient that accumulation and CUDA graphs keep, that makes three tensors of the weight's size.
"""

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from balanced.utils import torch_internals


def accumulated_early(weight: Tensor, rows: Tensor, part: Tensor, factor: Tensor) -> bool:
    """In a backward pass: add `part * factor` to `weight.grad` now, if the result is the same. It may take `part`.

    The `rows`, the layer's input, must depend on the weight. Their part then comes later, and sets off whatever waits
    for the whole gradient, such as DDP's all-reduce.
    """
    if not (weight.is_leaf and weight.is_contiguous()) or (weight.grad is not None and weight.grad.is_sparse):
        return False
    node = get_gradient_edge(weight).node
    if not (_leads_to(rows.grad_fn, node) and torch_internals.accumulates_unseen(weight, node)):
        return False
    if weight.grad is None:
        weight.grad = part.to(weight.grad_dtype or weight.dtype).mul_(factor)
    else:
        weight.grad.addcmul_(part, factor)
    return True


def _leads_to(start: Node | None, end: Node) -> bool:
    todo, seen = [start], set()
    while todo:
        if (node := todo.pop()) is end:
            return True
        if node is not None and node not in seen:
            seen.add(node)
            todo += [edge[0] for edge in reversed(node.next_functions)]
    return False
