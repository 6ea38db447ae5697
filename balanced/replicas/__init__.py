"""What the wrapper and the step share: copies of a module, and running them side by side."""
