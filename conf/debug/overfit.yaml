# @package _global_
# Trains and validates on the first batch. A model that cannot learn it by heart has a fault.
debug:
  overfit_batches: 1

trainer:
  epochs: null
  max_steps: 200
  eval_every: 50
  patience: null
  ema: null
