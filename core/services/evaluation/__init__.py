"""Evaluation: suites, benchmarks of versions on them, and the gate."""
