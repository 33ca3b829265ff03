"""Tells loopback and private host names from public ones."""

import ipaddress
from urllib.parse import urlsplit

_PRIVATE_ENDINGS = (".localhost", ".local", ".lan", ".internal", ".home.arpa", ".svc", ".ts.net")


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def is_private(name: str) -> bool:
    """Tell whether a host is this machine or on a private network, without a DNS lookup."""
    try:
        return not ipaddress.ip_address(name).is_global
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_ENDINGS)


def host_of(url: str) -> str:
    """Return a URL's host, with every loopback address as `localhost`."""
    name = urlsplit(url).hostname or ""
    return "localhost" if is_loopback(name) else name
