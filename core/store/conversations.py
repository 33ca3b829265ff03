"""Saved conversations."""

import textwrap
import time

from ..schema.chat import Conversation, Turn
from ..schema.errors import NotFoundError
from .database import Database
from .feed import Feed

TITLE_LENGTH = 60


class ConversationStore:
    def __init__(self, database: Database, feed: Feed) -> None:
        self._database = database
        self._feed = feed

    def all(self) -> list[Conversation]:
        rows = self._database.rows("SELECT * FROM conversations ORDER BY updated_at DESC, id DESC")
        return [Conversation(**dict(row)) for row in rows]

    def get(self, conversation: int) -> Conversation:
        rows = self._database.rows("SELECT * FROM conversations WHERE id = ?", conversation)
        if not rows:
            raise NotFoundError(f"There is no conversation {conversation}; it may have been deleted. Start a new one.")
        turns = self._database.records(Turn, "SELECT body FROM turns WHERE conversation = ? ORDER BY id", conversation)
        return Conversation(**dict(rows[0]), turns=turns)

    def add(self, title: str) -> Conversation:
        number = self._database.execute("INSERT INTO conversations VALUES (NULL, ?, NULL, ?)", title, time.time())
        self._feed.changed("conversations")
        return self.get(number)

    def rename(self, conversation: int, title: str) -> Conversation:
        self._database.execute("UPDATE conversations SET title = ? WHERE id = ?", title, conversation)
        self._feed.changed("conversations")
        return self.get(conversation)

    def remove(self, conversation: int) -> None:
        self.get(conversation)
        self._database.execute("DELETE FROM conversations WHERE id = ?", conversation)
        self._feed.changed("conversations")

    def extend(self, conversation: int, target: str, turns: list[Turn]) -> None:
        with self._database.transaction():
            title = self.get(conversation).title or _title_from(turns)
            for turn in turns:
                self._database.execute("INSERT INTO turns VALUES (NULL, ?, ?)", conversation, turn.model_dump_json())
            self._database.execute(
                "UPDATE conversations SET title = ?, target = ?, updated_at = ? WHERE id = ?",
                title,
                target,
                time.time(),
                conversation,
            )
            self._feed.changed("conversations")


def _title_from(turns: list[Turn]) -> str:
    text = " ".join(next((turn.content for turn in turns if turn.role == "user"), "")[:1000].split())
    return text if len(text) <= TITLE_LENGTH else textwrap.wrap(text, TITLE_LENGTH - 1)[0] + "…"
