"""`fsdp`: weights, gradients and optimizer state sharded over a process per device, by torch's `fully_shard`."""
