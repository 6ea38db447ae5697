# @package _global_
# For experiment=accuracy: one sample on device 0, with exact gradients and whole-batch statistics.
parallel: {gpu0_bsz: 1}
