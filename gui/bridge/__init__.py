"""The window's link to the engine: background calls, the event stream, and cached state."""
