"""The control API's routes, a file for each feature."""
