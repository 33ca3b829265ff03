"""Answering a file of prompts."""
