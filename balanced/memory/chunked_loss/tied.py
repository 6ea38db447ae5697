"""The gradient of an output layer whose weight is also the input embedding's.

Autograd would hold the output layer's part until the embedding's arrives, at the very end of the backward pass. Beside
the gradient that accumulation and CUDA graphs keep, that makes three tensors of the weight's size.
"""

from torch import Tensor

from balanced.utils import torch_internals


def accumulated_early(weight: Tensor, part: Tensor, factor: Tensor) -> bool:
    """In a backward pass: add `part * factor` to `weight.grad` now, if the result is the same. It may take `part`.

    Autograd still visits the weight last, which sets off whatever waits for its whole gradient, such as DDP.
    """
    if not (weight.is_leaf and weight.requires_grad and weight.is_contiguous()):
        return False
    if (weight.grad is not None and weight.grad.is_sparse) or not torch_internals.accumulates_unseen(weight):
        return False
    if weight.grad is None:
        weight.grad = part.to(weight.grad_dtype or weight.dtype).mul_(factor)
    else:
        weight.grad.addcmul_(part, factor)
    return True
