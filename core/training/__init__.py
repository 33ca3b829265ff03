"""The job queue and the trainers."""
