"""The trainer: its configuration, data loading, loop, checkpoints and callbacks."""
