_target_: balanced.training.callbacks.wandb_logger.WandbLogger
mode: null # online or offline; null is WANDB_MODE, or else offline
project: null # null is WANDB_PROJECT, or else balanced
name: null # null is the name of the run's folder
# Any other key goes to wandb.init, as in +logger.entity=my-team or +logger.group=baselines
