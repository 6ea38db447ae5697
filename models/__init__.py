"""Plain modules. They know nothing of parallelism."""
