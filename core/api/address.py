"""Where the engine listens. Its token lasts across restarts, and so does its port while that is free."""

import contextlib
import json
import secrets
import socket

from ..schema.errors import UnavailableError
from ..schema.home import Home, write_private


def _listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # Inherited by each connection: a token should not wait for the next one.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def claim_address(home: Home, host: str, port: int | None) -> tuple[socket.socket, str, str]:
    """A listening socket, its URL and the token."""
    path = home.root / "identity.json"
    token, last_port, listener = secrets.token_urlsafe(32), 0, None
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        remembered = json.loads(path.read_text(encoding="utf-8"))
        token, last_port = str(remembered["token"]), int(remembered["port"])
    if port is None:
        with contextlib.suppress(OSError):
            listener = _listen(host, last_port)
    try:
        listener = listener or _listen(host, port or 0)
    except OSError as error:
        raise UnavailableError(
            f"Cannot listen on {host}, port {port or 'any'}: {error.strerror or error}. "
            f"Choose another host or port; saved ones are in {home.settings}."
        ) from None
    port = listener.getsockname()[1]
    write_private(path, json.dumps({"token": token, "port": port}))
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return listener, f"http://{f'[{reachable}]' if ':' in reachable else reachable}:{port}", token
