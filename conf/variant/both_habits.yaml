# @package _global_
# For experiment=accuracy: both habits together.
parallel: {gpu0_bsz: 1, reduction: mean_of_means, batchnorm: device0}
