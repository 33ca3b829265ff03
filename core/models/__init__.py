"""Finding, sizing, loading and evicting models."""

from .runtime import quieten_hub

quieten_hub()
