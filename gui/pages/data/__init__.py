"""The Data page: bring data in, and see exactly what will be learned from it."""
