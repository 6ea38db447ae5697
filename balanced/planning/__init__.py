"""Choosing the split, the micro-batches and the optimizer state's place from measured memory."""
