"""Publishes a version's adapter to the Hugging Face Hub."""
