"""Cleans text from files, models and other programs."""


def storable(text: str) -> str:
    """Replace lone surrogates, which neither SQLite nor JSON accepts."""
    return text.encode(errors="replace").decode()
