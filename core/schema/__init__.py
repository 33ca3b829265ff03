"""Types shared by the engine and its clients."""
