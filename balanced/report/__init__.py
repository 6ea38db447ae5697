"""What people look at: the console, TensorBoard and the comparison."""
