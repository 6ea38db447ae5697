"""The `balanced` strategy: persistent replicas, the loss inside each, and sharded optimizer state (ZeRO-1)."""
