# @package _global_
# A pretrained encoder on the texts and labels in data.path. The default learning rate would wipe out what it knows.
defaults:
  - override /model: encoder
  - override /data: table
  - override /optimizer: adamw
  - override /scheduler: onecycle

optimizer:
  lr: 5.0e-5

scheduler:
  pct_start: 0.06
  anneal_strategy: linear
  cycle_momentum: false

trainer:
  batch_size: 32
  epochs: 3
  clip_norm: 1.0
