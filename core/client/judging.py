"""The client's calls for the judge, and traces."""

from .data import DataCalls


class JudgingCalls(DataCalls):
    pass
