_target_: balanced.training.tasks.Classification
label_smoothing: 0.0
target: labels # the key, where a sample is a dict
