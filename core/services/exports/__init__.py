"""Versions and conversations as files for other programs."""
