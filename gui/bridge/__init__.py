"""The one way to the engine: background calls, the event stream, and what is known so far."""
