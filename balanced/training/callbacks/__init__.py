"""What follows a run: the console, TensorBoard and the profiler."""
