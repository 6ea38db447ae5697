"""The optimizer's step: loss scaling, clipping, fused kernels, and the partition of its state."""
