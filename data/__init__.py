"""Plain datasets of (input, target). They know nothing of parallelism."""
