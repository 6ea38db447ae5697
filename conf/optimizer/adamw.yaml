_target_: torch.optim.AdamW
_partial_: true
lr: 0.003
weight_decay: 0.01
