# @package _global_
# A language model whose outputs outweigh it: the case in which DataParallel fills GPU 0.
defaults:
  - override /model: transformer
  - override /data: pydoc

trainer:
  batch_size: 128
  epochs: 2
  log_every: 2
