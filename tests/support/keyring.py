"""A keyring in memory, so that no test opens the developer's own."""

import os
from pathlib import Path

from keyring.backend import KeyringBackend

VARIABLES = {
    "PYTHON_KEYRING_BACKEND": "tests.support.keyring.MemoryKeyring",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])),
}
"""These give it to an engine in another process."""


class MemoryKeyring(KeyringBackend):
    priority = 0

    def __init__(self):
        super().__init__()
        self.held = {}

    def get_password(self, service, username):
        return self.held.get((service, username))

    def set_password(self, service, username, password):
        self.held[service, username] = password

    def delete_password(self, service, username):
        del self.held[service, username]
