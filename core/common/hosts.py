"""Host names."""

import ipaddress
from urllib.parse import urlsplit

_PRIVATE_ENDINGS = (".localhost", ".local", ".lan", ".internal", ".home.arpa", ".svc", ".ts.net")


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def is_private(name: str) -> bool:
    """Whether it is this machine or on a private network, going by the name alone."""
    try:
        return not ipaddress.ip_address(name).is_global
    except ValueError:
        return "." not in name or name.endswith(_PRIVATE_ENDINGS)


def host_of(url: str) -> str:
    """Every spelling of this machine is `localhost`."""
    name = urlsplit(url).hostname or ""
    return "localhost" if is_loopback(name) else name
