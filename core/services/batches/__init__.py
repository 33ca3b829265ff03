"""Batch inference: a file of prompts, answered by one archetype or several."""
