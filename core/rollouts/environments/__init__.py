"""Environments, which a policy plays turn by turn."""
