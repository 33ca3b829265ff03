"""The client's calls for the OpenAI-compatible API's address and key."""

from .data import DataCalls


class AccessCalls(DataCalls):
    pass
