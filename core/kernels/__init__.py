"""Tensor operations for inference and training: torch references, and faster kernels that must match them."""

BLOCK_SIZE = 16
"""Tokens in a block of the KV cache."""
