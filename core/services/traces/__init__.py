"""Trace sets: a file of tasks, tried several times, scored and paired."""
