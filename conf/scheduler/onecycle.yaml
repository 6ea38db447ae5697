_target_: torch.optim.lr_scheduler.OneCycleLR
_partial_: true
max_lr: ${optimizer.lr}
total_steps: total_steps
pct_start: 0.3
