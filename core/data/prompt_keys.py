"""Hashes that find the same prompt in other data, whatever its case, spacing and final punctuation."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..common.operation import OperationContext
from ..schema.data import Content
from .dialects.messages import Messages, trained_turns
from .index import conversation_of, is_text, text_key
from .table import DatasetTable

_known = WeakKeyDictionary[DatasetTable, dict[frozenset[int], set[int]]]()
"""Cached keys: the window asks for a verdict often, and a large table takes seconds to read."""


class PromptKey(NamedTuple):
    text: int
    """The hash of the user's turns alone. Recorded traffic has system messages, and held-out files rarely do."""
    whole: int


def _key(messages: Messages) -> PromptKey:
    text = " ".join(message["content"] for message in messages if message["role"] == "user")
    whole = " ".join(message["content"] for message in messages)
    return PromptKey(key := text_key(text), key if whole == text else text_key(whole))


def prompts_in(content: Content) -> list[PromptKey]:
    """Return a key for what comes before each reply. The last is what a benchmark asks."""
    if is_text(content):
        return [_key([{"role": "user", "content": content["text"]}])]
    if "prompt" in content:
        return [_key(content["prompt"])]
    messages = conversation_of(content)
    return [_key(messages[:place]) for place in trained_turns(messages)]


def keys_at(table: DatasetTable, positions: Sequence[int], task: OperationContext) -> set[int]:
    """Return both hashes of every prompt in these rows."""
    keys: set[int] = set()
    for content in table.contents(positions):
        task.check()
        keys.update(*prompts_in(content))
    return keys


def trainable_keys(table: DatasetTable, without: frozenset[int], task: OperationContext) -> set[int]:
    """Return both hashes of every prompt that a run may learn from, if it leaves out the rows at these positions."""
    known = _known.setdefault(table, {})
    if (keys := known.get(without)) is None:
        rows = [row.position for row in table.row_metas() if not row.held_out and row.position not in without]
        keys = known[without] = keys_at(table, rows, task)
        # The gate compares two versions.
        _known[table] = dict(list(known.items())[-2:])
    return keys
