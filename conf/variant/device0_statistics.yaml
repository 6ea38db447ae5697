# @package _global_
# For experiment=accuracy: the running statistics come from device 0's one sample.
parallel: {gpu0_bsz: 1, batchnorm: device0}
