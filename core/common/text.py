"""Cleans text from files, models and other programs."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any


def storable(text: str) -> str:
    """Replace lone surrogates, which neither SQLite nor JSON accepts."""
    return text.encode(errors="replace").decode()


def column_key(name: str) -> str:
    """Normalize a column's name, so that 'Task Prompt', 'task_prompt' and 'taskPrompt' are the same."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def keyed(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {column_key(str(name)): value for name, value in fields.items()}
