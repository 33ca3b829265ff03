"""Talking to an archetype."""
