"""The client's calls for trajectories."""

from .data import DataCalls


class TrajectoryCalls(DataCalls):
    pass
