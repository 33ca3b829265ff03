"""The machine at a glance: devices, history, what is loaded, and what has happened."""
