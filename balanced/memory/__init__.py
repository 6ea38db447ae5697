"""Measuring each device's memory, and planning with the measurements."""
