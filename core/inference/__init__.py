"""The inference engine: tokens in, tokens out, for every request on one loaded base.

    Scheduler ──ForwardBatch──▶ ModelRunner ──logits──▶ Sampler ──one transfer──▶ sequences
        │                            │
    KVPool, BlockManager          KVCache, LoRA, CUDA graphs

`engine.py` has the loop. What is on the left imports no torch.
"""
