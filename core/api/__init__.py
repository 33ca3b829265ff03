"""The engine's HTTP server: the control API under /api, and the OpenAI-compatible one under /v1."""
