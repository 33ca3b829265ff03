"""Readings from the GPUs and the system."""
