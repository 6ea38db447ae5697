"""Devices and their streams, the split of a batch, and the sums that travel between devices."""
