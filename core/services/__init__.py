"""Features above serving and training: archetypes, batches, traces, evaluation, releases, automation and storage."""
