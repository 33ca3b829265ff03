"""The client's calls for environments."""

from ..schema.environments import EnvironmentInfo
from .data import DataCalls


class EnvironmentCalls(DataCalls):
    def environments(self) -> list[EnvironmentInfo]:
        """The built-in ones, then the plug-ins."""
        return self._transport.many(EnvironmentInfo, "GET", "/environments")
