"""`ddp`: DistributedDataParallel, with a process per device."""
