"""Routing and batched generation."""
