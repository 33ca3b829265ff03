"""Reading users' files and rendering them as tokens."""
