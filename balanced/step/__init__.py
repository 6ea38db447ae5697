"""`BalancedStep`: resident replicas, the loss inside each, and optimizer state spread over the devices."""
