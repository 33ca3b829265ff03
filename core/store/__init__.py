"""Persistent state: the SQLite database and the files beside it."""
