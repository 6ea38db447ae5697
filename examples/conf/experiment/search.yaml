# @package _global_
# Optuna searches for the learning rate and the width with the highest accuracy:
#   pip install ".[search]"
#   python train.py --config-dir examples/conf experiment=search
defaults:
  - override /model: mlp
  - override /optimizer: sgd
  - override /parallel: single
  - override /hydra/sweeper: optuna

trainer:
  monitor: accuracy
  patience: 3 # a trial stops once it no longer gains, and its best evaluation counts

hydra:
  mode: MULTIRUN
  sweeper:
    direction: maximize # minimize for a loss
    n_trials: 20
    n_jobs: 1
    sampler:
      seed: 0
    params:
      optimizer.lr: tag(log, interval(0.001, 100.0)) # the highest rates diverge, and the search goes on
      model.width: choice(32, 128, 512)
