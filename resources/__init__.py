"""Data that ships with Greenroom."""
