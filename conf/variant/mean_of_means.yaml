# @package _global_
# For experiment=accuracy: device 0's one sample weighs as much as any other device's whole share.
parallel: {gpu0_bsz: 1, reduction: mean_of_means}
