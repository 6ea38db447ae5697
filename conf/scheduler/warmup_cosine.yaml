_target_: balanced.optim.schedules.warmup_cosine
_partial_: true
total_steps: total_steps
warmup: 0.05 # a fraction of the run, or from 1 a number of steps
final: 0.0 # the last learning rate, as a fraction of optimizer.lr
