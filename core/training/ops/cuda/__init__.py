"""The fast path on a GPU: a Llama or Qwen with a hand-written backward pass, which never reads the device."""
