"""The client's calls for environments."""

from .data import DataCalls


class EnvironmentCalls(DataCalls):
    pass
