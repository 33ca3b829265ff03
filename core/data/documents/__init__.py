"""Reads documents into blocks, with a module for each format, and cuts the blocks into passages."""
