"""A dataset's rows under one map, in a SQLite file of their own, so that a million rows need no memory.

An index is derived from the stored files. It can be deleted at any time and is then built again.
"""

import contextlib
import hashlib
import sqlite3
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..common.text import storable
from ..schema.data import Content
from .dialects.messages import Messages, trained_turns
from .dialects.rows import encode

FORMAT = 4
"""Part of an index's name. Raise it whenever this layout changes. A change to the rows needs a new `EDITION`."""
SOURCE_CHARACTERS = 2000
_LABEL_CHARACTERS = 120


class RowMeta(NamedTuple):
    """What splitting, pairing and checks need to know about a row, without its text."""

    position: int
    row: int
    prompt_key: int
    row_key: int
    group_key: int | None
    label: str | None
    """The reply, if it is short enough to be the name of a class."""
    size: int
    reward: float | None
    identical: bool
    """Whether it is a pair whose chosen and rejected replies are the same."""
    user_key: int = 0
    """A hash of the user's turns before the last reply, or of raw text, as `folded` leaves them."""
    held_out: bool = False
    """Whether it is from a validation or test split, and so must not be trained on."""


class IndexEntry(NamedTuple):
    position: int
    row: int
    reason: str | None
    body: str
    """JSON; or, for a skipped row, the start of its source."""
    search: str
    held_out: bool
    row_meta: RowMeta | None


def is_text(content: Content) -> bool:
    return "prompt" not in content and "messages" not in content


def conversation_of(content: Content) -> Messages:
    """Return the messages that supervised training would see: for a pair, the chosen side."""
    messages: Messages = content.get("messages") or content["prompt"] + content.get("chosen", [])
    return messages


def short_hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


def folded(text: str) -> str:
    """Remove what does not change a prompt: its case, its spacing and its final punctuation."""
    plain = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return plain.rstrip(" .!?") or plain


def text_key(text: str) -> int:
    return short_hash(folded(text).encode())


def asked_in(content: Content) -> str:
    """Return the user's turns before the last reply, or the raw text."""
    if is_text(content):
        return str(content["text"])
    messages = conversation_of(content)
    return _asked(content, messages, trained_turns(messages))


def _asked(content: Content, messages: Messages, turns: list[int]) -> str:
    answered = messages[: turns[-1]] if turns and ("messages" in content or "chosen" in content) else messages
    return " ".join([message["content"] for message in answered if message["role"] == "user"])


def usable_entry(position: int, row: int, content: Content, held_out: bool = False) -> IndexEntry:
    body, label = encode(content), None
    if is_text(content):
        prompt = asked = searched = content["text"]
    else:
        messages = conversation_of(content)
        turns = trained_turns(messages)
        prompt = " ".join(message["content"] for message in messages[: turns[0] if turns else None])
        asked = _asked(content, messages, turns)
        searched = "\n".join(
            f"{message['content']}{message.get('reasoning_content', '')}{message.get('tool_calls', '')}"
            for message in (messages + content["rejected"] if "chosen" in content else messages)
        )
        if len(turns) == 1 and 0 < len(reply := messages[turns[0]]["content"].strip()) <= _LABEL_CHARACTERS:
            label = reply
    prompt_key = text_key(prompt)
    row_meta = RowMeta(
        position,
        row,
        prompt_key=prompt_key,
        row_key=short_hash(body),
        group_key=short_hash(content["group"].encode()) if "group" in content else None,
        label=label,
        size=len(body),
        reward=content.get("reward") if "messages" in content else None,
        identical="chosen" in content and content["chosen"] == content["rejected"],
        user_key=prompt_key if asked == prompt else text_key(asked),
        held_out=held_out,
    )
    return IndexEntry(position, row, None, body.decode(), searched.casefold(), held_out, row_meta)


def skipped_entry(position: int, row: int, reason: str, source: str, held_out: bool) -> IndexEntry:
    reason, source = (storable(text) for text in (reason, source[:SOURCE_CHARACTERS]))
    return IndexEntry(position, row, reason, source, f"{reason}\n{source}".casefold(), held_out, None)


def write_index(path: Path, entries: Iterable[IndexEntry]) -> None:
    """Write an index. Texts and `RowMeta`s are in separate tables, so that reading all metadata reads no text."""
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(
            f"""PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
            CREATE TABLE entries (position INTEGER PRIMARY KEY, row, reason, body, search);
            CREATE INDEX skipped ON entries (position) WHERE reason IS NOT NULL;
            CREATE TABLE held_out (position INTEGER PRIMARY KEY);
            CREATE TABLE sketches (position INTEGER PRIMARY KEY, {", ".join(RowMeta._fields[1:])});"""
        )
        add_meta = f"INSERT INTO sketches VALUES ({', '.join('?' * len(RowMeta._fields))})"
        for entry in entries:
            connection.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", entry[:5])
            if entry.held_out:
                connection.execute("INSERT INTO held_out VALUES (?)", entry[:1])
            if entry.row_meta:
                connection.execute(add_meta, entry.row_meta)
        connection.commit()
