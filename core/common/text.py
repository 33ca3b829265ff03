"""Text from files, models and other programs."""


def storable(text: str) -> str:
    """Without lone surrogates, which neither SQLite nor JSON takes."""
    return text.encode(errors="replace").decode()
