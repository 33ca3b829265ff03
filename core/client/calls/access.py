"""The client's calls for the OpenAI-compatible API's address and key."""

from ...schema.access import ApiAccess
from .base import Calls


class AccessCalls(Calls):
    def api_access(self) -> ApiAccess:
        """Return the address and key for OpenAI clients. The key opens only the routes that generate."""
        return self._access("GET", "/access")

    def rotate_api_key(self) -> ApiAccess:
        """Make a new key. The old one stops working at once."""
        return self._access("POST", "/access/rotate")

    def _access(self, method: str, path: str) -> ApiAccess:
        # Behind a proxy, the engine does not know the address that leads to it from here.
        key = self._transport.one(ApiAccess, method, path).key
        return ApiAccess(base_url=f"{self._transport.url.rstrip('/')}/v1", key=key)
