"""The client's calls for other backends."""

from .data import DataCalls


class BackendCalls(DataCalls):
    pass
