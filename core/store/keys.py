"""API keys for backends and Tinker, from the environment or else the system keyring. They are never put in a file."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

from ..common.errors import ConflictError, InvalidInputError, UnavailableError
from ..schema.backends import HOSTED, BackendSetup

SERVICE = "greenroom"
TINKER = "tinker.training"
"""Tinker's name in the keyring. No backend's name can have a dot."""
_VARIABLES = {HOSTED: "GROQ_API_KEY", TINKER: "TINKER_API_KEY"}


def key_variable(backend: str) -> str:
    return _VARIABLES.get(backend) or f"GREENROOM_KEY_{backend.upper().replace('-', '_')}"


class KeyStore:
    def __init__(self, home: Path, environment: Mapping[str, str]) -> None:
        self._home = home
        self._environment = environment

    def source(self, setup: BackendSetup) -> str | None:
        variable = key_variable(setup.name)
        return variable if self._environment.get(variable, "").strip() else "keyring" if setup.key_stored else None

    def get(self, setup: BackendSetup) -> str | None:
        """Return a backend's key. The keyring may ask to be unlocked, so it is opened only if it holds the key."""
        source = self.source(setup)
        if source != "keyring":
            return source and _clean(self._environment[source], f"The variable {source}")
        with _keyring(setup.name) as keyring:
            key: str | None = keyring.get_password(SERVICE, self._account(setup.name))
        if key is None:
            raise UnavailableError(f"The key of {setup.name} is no longer in the system keyring. Give it again.")
        return _clean(key, f"The keyring's entry for {setup.name}")

    def set(self, backend: str, key: str) -> None:
        key = _clean(key, "That")
        with _keyring(backend) as keyring:
            keyring.set_password(SERVICE, self._account(backend), key)
            # A keyring that is turned off takes a key without a word, and drops it.
            if keyring.get_password(SERVICE, self._account(backend)) != key:
                raise keyring.errors.NoKeyringError

    def delete(self, backend: str) -> None:
        with _keyring(backend) as keyring:
            if keyring.get_password(SERVICE, self._account(backend)) is not None:
                keyring.delete_password(SERVICE, self._account(backend))

    def tinker(self) -> str | None:
        """Return Tinker's key. Call this only for a Tinker recipe, since the keyring may ask to be unlocked."""
        if given := self._environment.get(variable := key_variable(TINKER), "").strip():
            return _of_tinker(given, f"The variable {variable}")
        try:
            with _keyring(TINKER) as keyring:
                key = keyring.get_password(SERVICE, self._account(TINKER))
        except UnavailableError:
            return None
        return None if key is None else _of_tinker(key, "The keyring's entry for Tinker")

    def set_tinker(self, key: str) -> None:
        if self._environment.get(variable := key_variable(TINKER), "").strip():
            raise ConflictError(f"The variable {variable} overrides the keyring. Unset it and restart the engine.")
        self.set(TINKER, _of_tinker(key, "That"))

    def _account(self, backend: str) -> str:
        # Two homes may each have a backend of one name.
        return f"{backend} in {self._home}"


def _clean(key: str, what: str) -> str:
    """Validate a key. The HTTP library's own error for a bad header would quote it."""
    if not re.fullmatch(r"[!-~]{1,8192}", key.strip()):
        raise InvalidInputError(f"{what} is not a key: one is ASCII with no spaces, and not empty. Copy it again.")
    return key.strip()


def _of_tinker(key: str, what: str) -> str:
    if not (key := _clean(key, what)).startswith("tml-"):
        raise InvalidInputError(f"{what} is not a key of Tinker's, which starts with tml-. Copy it again.")
    return key


@contextlib.contextmanager
def _keyring(backend: str) -> Iterator[ModuleType]:
    import keyring
    import keyring.errors

    try:
        yield keyring
    except Exception as error:
        # Only the error's type is shown, since its text is another program's and might hold the key.
        missing = isinstance(error, keyring.errors.NoKeyringError)
        cause = "has no system keyring" if missing else f"could not open its system keyring ({type(error).__name__})"
        raise UnavailableError(
            f"The engine's machine {cause}, and keys are never kept in a file. "
            f"Set the variable {key_variable(backend)} instead, and restart the engine with `greenroom stop`."
        ) from None
