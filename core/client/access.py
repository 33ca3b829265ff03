"""The client's calls for the OpenAI-compatible API's address and key."""

from ..schema.access import ApiAccess
from .data import DataCalls


class AccessCalls(DataCalls):
    def api_access(self) -> ApiAccess:
        """What an OpenAI client needs. The key opens /v1 and nothing else."""
        return self._transport.one(ApiAccess, "GET", "/access")

    def rotate_api_key(self) -> ApiAccess:
        """Make a new key. The old one stops working at once."""
        return self._transport.one(ApiAccess, "POST", "/access/rotate")
