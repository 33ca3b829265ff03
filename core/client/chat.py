"""The client's calls for chat, conversations and batches."""

from .data import DataCalls


class ChatCalls(DataCalls):
    pass
