"""Suites, scoring versions on them, and the gate."""
