"""Finding, sizing, loading and evicting models."""
