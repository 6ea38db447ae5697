# @package _global_
# Two convolutions with BatchNorm on the whole of Fashion-MNIST, in 1,888 steps.
defaults:
  - override /model: cnn
  - override /data: fashion_mnist
  - override /optimizer: adamw
  - override /scheduler: onecycle

model:
  width: 32
  hidden: 256
  dropout: 0.25

task:
  label_smoothing: 0.05

optimizer:
  lr: 0.004
  weight_decay: 0.05

trainer:
  batch_size: 512
  epochs: 16
  log_every: 50
