_target_: balanced.training.numeric_tasks.Multilabel
threshold: 0.5 # the probability above which a label is predicted
target: labels # the key, where a sample is a dict
