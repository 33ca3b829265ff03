"""A file of tasks, tried several times, scored and paired."""
