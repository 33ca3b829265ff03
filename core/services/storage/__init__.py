"""Copies of versions and windows in an object store, and the home's own disk."""
