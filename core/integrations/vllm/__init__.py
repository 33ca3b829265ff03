"""GRPO's rollouts on a vLLM server, through TRL's client: the sync method nccl."""
