# @package _global_
# What an uneven split does to a BatchNorm model under the usual habits, against the defaults and one device.
hydra:
  mode: MULTIRUN
  sweep:
    subdir: ${hydra.job.num}_${run_label:}_${hydra.runtime.choices.variant}${_swept:variant}
  sweeper:
    params:
      +variant: one_device,defaults,mean_of_means,device0_statistics,both_habits
      seed: 0,1,2

trainer:
  epochs: 5
