"""Recognizes a reply that was cut off, however a provider or a log spells it."""

from collections.abc import Mapping
from typing import Any

from .text import column_key, keyed

_REASONS = ("finishreason", "stopreason", "donereason", "nativefinishreason", "finishdetails", "incompletedetails")
_FLAGS = ("truncated", "istruncated", "wastruncated")
ENDING_KEYS = frozenset(
    f"{whose}{key}" for whose in ("", "response", "completion", "chosen", "rejected") for key in (*_REASONS, *_FLAGS)
)
HOLDER_KEYS = frozenset(
    ("metadata", "meta", "metainfo", "responsemetadata", "generationinfo", "response", "body", "choices", "candidates")
)
"""The keys of the objects in which logs nest a finish reason."""
_UNFINISHED = frozenset((
    "length", "maxtokens", "maxoutputtokens", "maxnewtokens", "maxlength", "modellength", "limit", "tokenlimit",
    "modelcontextwindowexceeded", "truncated", "incomplete", "contentfilter", "contentfiltered", "safety", "recitation",
    "cancelled", "canceled", "abort", "aborted", "interrupted", "timeout", "error",
))  # fmt: skip
_DEEPEST = 3


def cut_off(fields: Mapping[str, Any], depth: int = 0) -> str | None:
    """Return why a reply was cut off, if its `keyed` fields say so. Training on it would teach stopping early."""
    for key in sorted(ENDING_KEYS.intersection(fields)):
        said = fields[key]
        if isinstance(said, dict):
            said = said.get("type") or said.get("reason") or said.get("unified")
        word = column_key(str(said)[:80])
        if key.endswith(_FLAGS) and word in ("true", "1", "yes"):
            return "it is marked as truncated"
        if word in _UNFINISHED:
            return f"its finish reason is {str(said)[:40]!r}"
    for key in sorted(HOLDER_KEYS.intersection(fields)) if depth < _DEEPEST else ():
        inner = fields[key][0] if isinstance(fields[key], list) and fields[key] else fields[key]
        if isinstance(inner, dict) and (cause := cut_off(keyed(inner), depth + 1)):
            return cause
    return None
