"""Replicas of a module: making them, running them side by side, and keeping them alike."""
