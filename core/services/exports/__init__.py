"""Exports of versions and conversations, as files for other programs."""
