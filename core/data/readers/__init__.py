"""Reads files as records. An unreadable record is reported in its position, so the others keep their numbers."""
