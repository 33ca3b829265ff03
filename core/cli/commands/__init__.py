"""The commands, a file for each feature."""
