"""A cheaper forward pass with the same loss and gradients, for any of TRL's trainers."""
