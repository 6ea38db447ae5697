_target_: balanced.training.callbacks.csv_logger.CsvLogger # writes metrics.csv in the run's folder
