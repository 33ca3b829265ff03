"""Deploys, rollbacks, and gradual and test releases."""
