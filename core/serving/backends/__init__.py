"""Backends: the local engine, vLLM, any OpenAI-compatible server, and the hosted fallback."""
