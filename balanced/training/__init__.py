"""The harness: configuration, data order, the one loop, checkpoints and processes."""
