"""Answering through other servers: vLLM, anything OpenAI-compatible, and the hosted fallback."""
