"""Hashes that find the same prompt in other data, whatever its case, spacing and final punctuation."""

import unicodedata
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..common.operation import OperationContext
from ..schema.data import Content
from .dialects.messages import Messages, trained_turns
from .index import conversation_of, is_text, short_hash
from .table import DatasetTable

_known = WeakKeyDictionary[DatasetTable, set[int]]()
"""Cached keys: the window asks for a verdict often, and a large table takes seconds to read."""


class PromptKey(NamedTuple):
    text: int
    """The hash of the user's turns alone. Recorded traffic has system messages, and held-out files rarely do."""
    whole: int


def _hash(text: str) -> int:
    folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return short_hash((folded.rstrip(" .!?") or folded).encode())


def _key(messages: Messages) -> PromptKey:
    text = " ".join(message["content"] for message in messages if message["role"] == "user")
    whole = " ".join(message["content"] for message in messages)
    return PromptKey(key := _hash(text), key if whole == text else _hash(whole))


def prompts_in(content: Content) -> list[PromptKey]:
    """Return a key for what comes before each reply. The last is what a benchmark asks."""
    if is_text(content):
        return [_key([{"role": "user", "content": content["text"]}])]
    if "prompt" in content:
        return [_key(content["prompt"])]
    messages = conversation_of(content)
    return [_key(messages[:place]) for place in trained_turns(messages)]


def trainable_keys(table: DatasetTable, task: OperationContext) -> set[int]:
    """Return both hashes of every prompt that a run on this table may learn from."""
    if (keys := _known.get(table)) is None:
        keys = set()
        for content in table.contents([row.position for row in table.row_metas() if not row.held_out]):
            task.check()
            keys.update(*prompts_in(content))
        _known[table] = keys
    return keys
