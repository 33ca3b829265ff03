"""A decoder's whole forward pass as one call into machine code, which Numba makes from the Python here.

Arithmetic is float32 on the base's own bytes: nothing is repacked or rounded again. Each token's sums are made in one
order, whatever else is in the pass. Buffers are raw addresses, so the CPU runner checks every size before it runs.
"""
