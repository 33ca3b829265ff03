"""An engine on another machine: its address and token, and whether one is chosen over the home's own."""

import json
import os
import re
from dataclasses import dataclass, field
from typing import Self

import httpx

from ..common.errors import InvalidInputError
from ..common.home import Home, write_private
from ..common.hosts import is_loopback

URL_VARIABLE = "GREENROOM_URL"
TOKEN_VARIABLE = "GREENROOM_TOKEN"
LOCAL = "local"
"""As the value of GREENROOM_URL: the home's own engine, whatever is remembered."""
TOKEN_SOURCE = "`greenroom address` prints it on the engine's machine"


def clean_url(text: str, what: str = "That") -> str:
    """Validate and normalise an engine's URL. No error repeats the text, as it may be a misplaced token."""
    text = text.strip()
    try:
        # A bare word is not taken for a host, or a token would be sent to the name server.
        url = httpx.URL(f"http://{text}" if re.fullmatch(r"[^/]+:[0-9]+/?", text) else text)
        sound = url.scheme in ("http", "https") and re.fullmatch(r"[\w.:-]+", url.host) and (url.port or 0) < 2**16
        url.host.encode("idna")
    except (httpx.InvalidURL, UnicodeError):
        sound = False
    if not sound:
        raise InvalidInputError(f"{what} is not an engine's address. Give one such as http://127.0.0.1:8800.")
    if url.userinfo or url.query or url.fragment:
        raise InvalidInputError("An engine's address is shown, so it holds no password or query. Give the token apart.")
    return str(url).rstrip("/")


def exposure(url: str) -> list[str]:
    """Return a warning if the network would see the token."""
    parts = httpx.URL(url)
    if parts.scheme == "https" or is_loopback(parts.host):
        return []
    return [f"{url} is plain HTTP, so the network can read the token, data and chats. Use an SSH tunnel."]


def url_in_environment() -> str:
    return os.environ.get(URL_VARIABLE, "").strip()


@dataclass(frozen=True)
class RemoteEngine:
    url: str
    token: str = field(repr=False)

    @classmethod
    def parse(cls, url: str, token: str) -> Self:
        """Validate an address and a token, which may also be all that `greenroom address` printed."""
        url, token = clean_url(url), token.rpartition(f"{TOKEN_VARIABLE}=")[2].strip()
        # What cannot go in a header would be quoted by the HTTP library's error.
        if not re.fullmatch(r"[!-~]{1,1024}", token):
            raise InvalidInputError(f"The token is empty, or holds spaces or odd characters. {TOKEN_SOURCE}.")
        return cls(url, token)

    @classmethod
    def chosen(cls, home: Home) -> Self | None:
        """Return the engine named by the environment, else the remembered one, else None for the home's own."""
        if not (named := url_in_environment()):
            return cls.remembered(home)
        if named.lower() == LOCAL:
            return None
        url = clean_url(named, URL_VARIABLE)
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            return cls.parse(url, token)
        # A remembered token goes to its own address only.
        if (known := cls.remembered(home)) and known.url == url:
            return known
        raise InvalidInputError(f"{URL_VARIABLE} is set, so set {TOKEN_VARIABLE} too. {TOKEN_SOURCE}.")

    @classmethod
    def remembered(cls, home: Home) -> Self | None:
        try:
            fields = json.loads(home.remote_file.read_text(encoding="utf-8"))
            return cls.parse(fields["url"], fields["token"])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, InvalidInputError):
            # Not taken for none: work meant for another machine would be done on this one.
            raise InvalidInputError(
                f"{home.remote_file} cannot be read. Run `greenroom attach URL` again, or `greenroom detach`."
            ) from None


def remember(home: Home, remote: RemoteEngine | None) -> None:
    try:
        if remote:
            write_private(home.remote_file, json.dumps({"url": remote.url, "token": remote.token}))
        else:
            home.remote_file.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInputError(
            f"Cannot write {home.remote_file}: {error.strerror}. Set {URL_VARIABLE} instead."
        ) from None
