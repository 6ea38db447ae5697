# @package _global_
# Supervised fine-tuning of a pretrained causal language model on the chats in data.path.
defaults:
  - override /model: causal_lm
  - override /data: chat
  - override /task: causal_lm
  - override /optimizer: adamw
  - override /scheduler: warmup_cosine

optimizer:
  lr: 1.0e-4 # suits LoRA and small models; to train all weights of a large one, use about 1e-5
  weight_decay: 0.0

trainer:
  batch_size: 16
  epochs: 3
  clip_norm: 1.0
