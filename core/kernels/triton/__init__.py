"""Triton kernels for a decoder's step on NVIDIA cards. Each has a twin in `reference.py`.

All that varies from step to step is data: the KV cache's blocks and the adapters are found by addresses held in
tensors, so one CUDA graph serves any requests, adapters and size of cache. There are no atomic adds, so the same
batch always gives the same numbers. With `TRITON_INTERPRET=1` the kernels run on the processor, for the tests.
"""
