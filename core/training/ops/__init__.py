"""The fast path: TRL's losses and gradients from a packed batch, in which a shared prompt is computed once."""
