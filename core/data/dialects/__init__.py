"""Converts records in any supported format, or dialect, to rows in TRL's conversational forms."""
