"""What a pass gave, in few enough numbers to keep while another pass overwrites the gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

from balanced.core.metrics import Sums
from balanced.utils import torch_internals

_SAMPLED = 64  # elements of each gradient
_SAMPLE_SLACK = 5  # a norm averages rounding away, and single elements do not


class Fingerprint(NamedTuple):
    """The loss, its count and each gradient's norm; and a sample of the gradients, which shows their direction."""

    sizes: Tensor
    sample: Tensor

    @property
    def loss(self) -> float:
        return float(self.sizes[0])

    @property
    def finite(self) -> bool:
        return bool(self.sizes.isfinite().all())

    def agrees(self, other: "Fingerprint", tolerance: float) -> bool:
        """Whether the two differ by rounding at most."""
        allowed = tolerance * (other.sizes.abs() + other.sizes[2:].max())
        # A sample may hold nothing but rounding errors, as of the bias before a softmax.
        scale = other.sample.norm() + tolerance * other.sizes[2:].max()
        close = (self.sample - other.sample).norm() <= _SAMPLE_SLACK * tolerance * scale
        return bool(close and ((self.sizes - other.sizes).abs() <= allowed).all())


def fingerprint(sums: Sums, grads: list[Tensor]) -> Fingerprint:
    """The fingerprint of a pass, on the host."""
    grads = grads or [sums.values.new_zeros(1)]  # a shard may use no trainable weight
    sizes = torch.cat([sums.values[:2], torch.stack(torch_internals.norms(grads))])
    sample = torch.cat([grad.reshape(-1)[:: (grad.numel() // _SAMPLED) | 1].clone() for grad in grads])
    return Fingerprint(sizes.cpu(), sample.cpu().to(torch.promote_types(sample.dtype, torch.float64)))
