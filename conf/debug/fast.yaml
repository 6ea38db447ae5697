# @package _global_
# A few steps, a short evaluation and a checkpoint: does the run work at all?
debug:
  eval_batches: 2

trainer:
  max_steps: 5
  log_every: 1
