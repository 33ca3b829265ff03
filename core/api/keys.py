"""The two secrets: the token opens every route, and the inference key opens only the routes that generate."""

import contextlib
import secrets
import threading

from ..common.home import Home, write_private


class ApiKeys:
    def __init__(self, home: Home, token: str) -> None:
        self.token = token
        self.inference = ""
        self._path = home.root / "inference.key"
        self._rotating = threading.Lock()
        with contextlib.suppress(OSError, ValueError):
            self.inference = self._path.read_text(encoding="ascii").strip()
        if not self.inference:
            self.rotate()

    def rotate(self) -> None:
        key = f"gr-{secrets.token_urlsafe(32)}"
        with self._rotating:
            write_private(self._path, key)
            self.inference = key
