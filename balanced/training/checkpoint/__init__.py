"""Checkpoints: what they hold, and their files."""
