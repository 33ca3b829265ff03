"""What the cast has done, and the places to do more."""
