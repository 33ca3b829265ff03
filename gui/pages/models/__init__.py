"""The Models page: the Hub, and the models on disk."""
