"""Speed and memory, side by side with what this project replaces: `python -m benchmarks`."""
