_target_: balanced.training.callbacks.mlflow_logger.MlflowLogger
tracking_uri: null # null is MLFLOW_TRACKING_URI, or else mlflow.db in the working folder
experiment: null # null is MLFLOW_EXPERIMENT_NAME, or else balanced
name: null # null is the name of the run's folder
tags: {}
