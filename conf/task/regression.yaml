_target_: balanced.training.numeric_tasks.Regression
loss: mse # or mae, huber
target: labels # the key, where a sample is a dict
