"""SyncBatchNorm for uneven and empty shares, on any device."""
