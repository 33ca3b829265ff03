"""The client's methods, a file for each feature."""
