"""What forward passes write to their replicas: noticing it, and copying it to the others."""
