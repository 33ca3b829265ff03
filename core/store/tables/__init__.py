"""The database's tables, a file for each feature."""
