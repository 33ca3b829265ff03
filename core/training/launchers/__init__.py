"""Launchers, which train a stage in the engine, in processes beside it, or on a cluster."""
