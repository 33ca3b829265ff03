"""Finding, sizing, loading and evicting models."""

from .. import data  # noqa: F401 - sets the Hub's variables before anything here imports it
