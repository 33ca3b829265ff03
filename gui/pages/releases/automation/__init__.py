"""The Automation tab."""
