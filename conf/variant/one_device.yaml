# @package _global_
# For experiment=accuracy: the reference.
parallel: {strategy: single}
