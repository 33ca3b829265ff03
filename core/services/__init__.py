"""The life of an archetype: creation, benchmarks, deployment."""
