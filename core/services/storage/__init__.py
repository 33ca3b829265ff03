"""Versions and windows to and from a store, and the home's own disk."""
