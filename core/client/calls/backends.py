"""The client's calls for other backends."""

from typing import Any

from ...schema.backends import Backend, clean_backend_name
from .base import Calls


class BackendCalls(Calls):
    def backends(self) -> list[Backend]:
        """List the backends, except `local`, with their health as last probed."""
        return self._transport.many(Backend, "GET", "/backends")

    def add_backend(self, name: str, /, url: str | None = None, **fields: Any) -> Backend:
        """Add a backend with the fields of `NewBackend`. One that is down is added too: check its `state`."""
        return self._transport.one(Backend, "POST", "/backends", {"name": name, "url": url, **fields})

    def edit_backend(self, name: str, /, **changes: Any) -> Backend:
        """Change fields of `BackendChanges`. `edit_backend("groq", enabled=True)` turns the hosted one on."""
        return self._transport.one(Backend, "PATCH", _path(name), changes)

    def remove_backend(self, name: str) -> None:
        """Remove a backend and its key. This is refused while an archetype lists it."""
        self._transport.call("DELETE", _path(name))

    def set_backend_key(self, name: str, key: str) -> Backend:
        """Keep a key in the system keyring of the engine's machine."""
        return self._transport.one(Backend, "PUT", f"{_path(name)}/key", {"key": key})

    def remove_backend_key(self, name: str) -> Backend:
        return self._transport.one(Backend, "DELETE", f"{_path(name)}/key")

    def probe_backends(self, name: str | None = None) -> list[Backend]:
        """Forget what was known of one backend, or of all, and probe those that are on."""
        return self._transport.many(Backend, "POST", "/backends/probe", {"name": name})


def _path(name: str) -> str:
    return f"/backends/{clean_backend_name(name)}"
