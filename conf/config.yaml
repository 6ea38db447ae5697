defaults:
  - _self_
  - parallel: balanced
  - model: cnn
  - data: digits
  - task: classification
  - optimizer: adamw
  - scheduler: cosine
  - logger: null
  - experiment: null
  - debug: null
  - override hydra/job_logging: none # each run writes its own log, once it holds its folder

seed: 0
resume: null # a run folder to go on in
init_from: null # a run folder or a file whose weights to start from
metrics: {} # torchmetrics objects over the whole validation set, by name
callbacks: {} # by name

parallel:
  devices: auto # or a count, or a list: [0,1], [cuda:0,cpu]
  gpu0_bsz: null # the most samples device 0 takes per step; null is an even split; auto plans it
  split: null # every share, such as [2,3,3]
  memory_limit: null # a budget for all devices or for each: 300MiB, [4GiB,12GiB]
  batchnorm: sync # or local; device0 is DataParallel's habit, to compare against
  reduction: exact # mean_of_means is the usual habit, to compare against
  graphs: auto # CUDA graphs under balanced; auto uses them where a replay does what the Python would
  shard_optimizer: auto # auto spreads optimizer state under balanced, and not under ddp
  recompute: auto # activation checkpointing of repeated blocks; auto is where memory needs it
  recover: true # redo a step in smaller micro-batches when memory runs out
  timeout_s: 600 # how long a step may stall; null for no limit

trainer:
  batch_size: 64 # over all devices and micro-batches
  accumulate: 1
  epochs: 10
  max_steps: null
  precision: fp32 # or fp64, bf16, fp16
  compile: false # torch.compile, under single, balanced and ddp
  chunked_loss: true # never hold all logits of a wide last layer
  clip_norm: null
  param_groups: [] # such as [{match: "*.bias", weight_decay: 0}]
  shuffle: true
  workers: 0 # loader processes
  log_every: 10
  eval_every: null # in steps; null is once an epoch
  monitor: loss # the validation metric for best.pt, patience, scheduler=plateau, sweepers and the report
  monitor_mode: null # min or max; null is min for loss, and else max
  patience: null # stop after this many evaluations in a row with no gain
  ema: null # the decay of a weight average, such as 0.999, which is evaluated and saved
  checkpoint_every: 1000
  keep_checkpoints: 3
  check: true # a short check of the data, model and task before the first step; it only warns
  profile: false # write a trace of a few steps into the run folder

hydra:
  output_subdir: null # the run writes it: Hydra would overwrite an earlier run's before that can be refused
  job:
    name: train
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}_${run_label:}_${unique:}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}_sweep_${unique:}
    subdir: ${hydra.job.num}_${run_label:}${_swept:}
  help:
    app_name: balanced train
