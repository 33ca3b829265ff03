"""Stores and searches conversations. Each is a tree of turns, so an edit or a regenerated reply loses nothing."""

import json
import sqlite3
import textwrap
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...common.errors import InvalidInputError, NotFoundError
from ...schema.attachments import split_attachments
from ...schema.chat import Conversation, ConversationMatch, Thumb, Turn
from ..database import Database
from ..events import EventBus, PublishingStore
from .feedback import TurnRef, forget_feedback, record_feedback
from .trajectories import TrajectoryStore
from .turn_tree import TurnNode, TurnTree

TITLE_LENGTH = 60
_EXCERPT_BEFORE, _EXCERPT_LENGTH = 12, 120
_STORED = {"role", "content", "time", "reply", "target"}


class ConversationHistory(NamedTuple):
    """The turns that new ones will follow, and the turn that they replace, if any."""

    history: list[Turn]
    replaced: Turn | None = None


class ConversationStore(PublishingStore):
    def __init__(self, database: Database, events: EventBus, trajectories: TrajectoryStore) -> None:
        super().__init__(database, events)
        self._trajectories = trajectories
        self._record_old_picks()

    def all(self) -> list[Conversation]:
        return list(map(_listed, self._database.rows("SELECT * FROM conversations ORDER BY updated_at DESC, id DESC")))

    def get(self, conversation: int) -> Conversation:
        with self._database.transaction():
            found, tree = self._find(conversation), self._tree(conversation)
            found.turns = self._turns(tree, tree.line())
        return found

    def _find(self, conversation: int) -> Conversation:
        if not (rows := self._database.rows("SELECT * FROM conversations WHERE id = ?", conversation)):
            raise NotFoundError(f"There is no conversation {conversation}; it may have been deleted. Start a new one.")
        return _listed(rows[0])

    def _tree(self, conversation: int) -> TurnTree:
        self._find(conversation)
        return TurnTree(self._database, conversation)

    def _turns(self, tree: TurnTree, nodes: Sequence[TurnNode]) -> list[Turn]:
        wanted = [side.id for node in nodes for side in tree.sides(node)]
        sql = "SELECT id, body, thumb, correction FROM turns WHERE id IN (SELECT value FROM json_each(?))"
        stored = {row[0]: row for row in self._database.rows(sql, json.dumps(wanted))}

        def read(node: TurnNode) -> Turn:
            _, body, thumb, correction = stored[node.id]
            turn = Turn.model_validate_json(body)
            turn.thumb, turn.correction = thumb, correction
            turn.id, turn.picked = node.id, node.picked_at is not None
            return turn

        turns = list(map(read, nodes))
        for turn, node in zip(turns, nodes, strict=True):
            if len(sides := tree.sides(node)) > 1:
                turn.sides = list(map(read, sides))
            if len(takes := tree.takes(node)) > 1:
                turn.takes = takes
        return turns

    def add(self, title: str) -> Conversation:
        sql = "INSERT INTO conversations (title, updated_at) VALUES (?, ?)"
        number = self._database.execute(sql, title, time.time())
        self._events.changed("conversations")
        return self.get(number)

    def rename(self, conversation: int, title: str) -> Conversation:
        self._database.execute("UPDATE conversations SET title = ? WHERE id = ?", title, conversation)
        self._events.changed("conversations")
        return self.get(conversation)

    def remove(self, conversation: int) -> None:
        with self._database.transaction():
            self._find(conversation)
            self._database.execute("DELETE FROM conversations WHERE id = ?", conversation)
            forget_feedback(self._trajectories, conversation)
            self._events.changed("conversations")

    def opening(self, conversation: int, replacing: int | None = None) -> ConversationHistory:
        """Return the history up to the conversation's end, or up to the turn that is being replaced."""
        with self._database.transaction():
            tree = self._tree(conversation)
            if replacing is None:
                return ConversationHistory(self._turns(tree, tree.line()))
            *history, replaced = self._turns(tree, tree.line_to(replacing))
        return ConversationHistory(history, replaced)

    def answer_to(self, conversation: int, turn: int) -> Turn | None:
        """Return the first reply that follows a turn."""
        with self._database.transaction():
            tree = self._tree(conversation)
            return next((found for found in self._turns(tree, tree.line(after=turn)) if found.reply), None)

    def extend(
        self,
        conversation: int,
        before: ConversationHistory,
        asked: Sequence[Turn],
        replies: Sequence[Turn],
        lead: int | None = None,
    ) -> None:
        """Add messages and the replies to them. The conversation continues from `lead`, else the first with text."""
        with self._database.transaction():
            tree, parent = self._tree(conversation), before.history[-1].id if before.history else None
            if before.replaced is None and (since := tree.line(after=parent)):
                # Another client has spoken meanwhile, and its turns stay in view.
                parent = since[-1].id
            for turn in asked:
                parent = self._insert(conversation, parent, turn)
            ids = [self._insert(conversation, parent, turn) for turn in replies]
            if len(ids) > 1:
                self._database.execute("UPDATE turns SET round = ?1 WHERE id BETWEEN ?1 AND ?2", ids[0], ids[-1])
            if lead is None:
                lead = min(range(len(ids)), key=lambda side: (_failed(replies[side]), not replies[side].content))
            title = self._find(conversation).title or _title_from(asked)
            sql = "UPDATE conversations SET title = ?, updated_at = ? WHERE id = ?"
            self._database.execute(sql, title, time.time(), conversation)
            self._follow(conversation, ids[lead])

    def _insert(self, conversation: int, parent: int | None, turn: Turn) -> int:
        sql = "INSERT INTO turns (conversation, parent, followed, body, search) VALUES (?, ?, 0, ?, ?)"
        body = turn.model_dump_json(include=_STORED)
        return self._database.execute(sql, conversation, parent, body, turn.content.casefold())

    def pick(self, conversation: int, turn: int) -> Conversation:
        """Continue from one of the replies given side by side, and record that it was preferred to the others."""
        with self._database.transaction():
            tree = self._tree(conversation)
            node = tree.node(turn)
            if node.round is None:
                raise InvalidInputError(f"Turn {turn} is not one of several replies given side by side. Pick one.")
            self._refuse_failed(tree, node)
            sql = "UPDATE turns SET picked_at = CASE id WHEN ? THEN ? END WHERE conversation = ? AND round = ?"
            self._database.execute(sql, turn, time.time(), conversation, node.round)
            self._record(conversation, turn)
            self._follow(conversation, turn)
            return self.get(conversation)

    def rate(self, conversation: int, turn: int, thumb: Thumb | None) -> Conversation:
        with self._database.transaction():
            self._reply(conversation, turn)
            self._database.execute("UPDATE turns SET thumb = ? WHERE id = ?", thumb, turn)
            self._record(conversation, turn)
            return self.get(conversation)

    def correct(self, conversation: int, turn: int, text: str | None) -> Conversation:
        with self._database.transaction():
            said = self._reply(conversation, turn).content
            if text is not None and text.strip() in ("", said.strip()):
                raise InvalidInputError(
                    "The correction is empty, or the same as the reply. Write what the reply should have been."
                )
            self._database.execute("UPDATE turns SET correction = ? WHERE id = ?", text, turn)
            self._record(conversation, turn)
            return self.get(conversation)

    def _reply(self, conversation: int, turn: int) -> Turn:
        tree = self._tree(conversation)
        (found,) = self._turns(tree, [tree.node(turn)])
        if found.reply is None or _failed(found):
            raise InvalidInputError(f"Turn {turn} is not a model's reply, or is one that failed. Choose another.")
        return found

    def _record(self, conversation: int, turn: int) -> None:
        """Update the trajectories for a turn's feedback, in the caller's transaction."""
        tree = self._tree(conversation)
        *history, node = tree.line_to(turn)
        turns = self._turns(tree, tree.children(node.parent))
        record_feedback(self._trajectories, TurnRef(conversation, self._turns(tree, history), turns))
        self._events.changed("conversations")

    def _record_old_picks(self) -> None:
        """Record the picks that a migration listed, as it could not make trajectories in SQL."""
        with self._database.transaction():
            for conversation, turn in self._database.rows("SELECT conversation, turn FROM unrecorded_picks"):
                self._record(conversation, turn)
            self._database.execute("DELETE FROM unrecorded_picks")

    def restore(self, conversation: int, turn: int) -> Conversation:
        """Bring a turn back into view, with what led to it and what followed it. No preference is recorded."""
        with self._database.transaction():
            tree = self._tree(conversation)
            self._refuse_failed(tree, tree.node(turn))
            self._follow(conversation, turn)
            return self.get(conversation)

    def _refuse_failed(self, tree: TurnTree, node: TurnNode) -> None:
        if _failed(self._turns(tree, [node])[0]):
            raise InvalidInputError(f"Reply {node.id} failed, so nothing can follow it. Choose another, or regenerate.")

    def _follow(self, conversation: int, turn: int) -> None:
        tree = self._tree(conversation)
        for node in tree.line_to(turn):
            lead = tree.lead(node.parent)
            if lead is not node or not node.followed:
                self._database.execute("UPDATE turns SET followed = ? WHERE id = ?", lead.followed + 1, node.id)
        (last,) = self._turns(tree, [tree.node(turn), *tree.line(after=turn)][-1:])
        sql = "UPDATE conversations SET target = ?, targets = ? WHERE id = ?"
        self._database.execute(sql, asked_of(last), json.dumps(list(map(asked_of, last.sides or [last]))), conversation)
        self._events.changed("conversations")

    def search(self, text: str, limit: int | None) -> list[ConversationMatch]:
        """Find text, in any case, in titles and in the turns of every branch. The newest conversation comes first."""
        if not (needle := text.strip().casefold()):
            raise InvalidInputError("There is nothing to search for. Give a word or a phrase.")
        self._index_old_turns()
        hits = defaultdict(list)
        with self._database.transaction():
            sql = "SELECT conversation, id FROM turns WHERE instr(search, ?) ORDER BY id"
            for conversation, turn in self._database.rows(sql, needle):
                hits[conversation].append(turn)
            found = [one for one in self.all() if one.id in hits or needle in one.title.casefold()]
            return [self._match(one, hits[one.id], needle) for one in found[:limit]]

    def _index_old_turns(self) -> None:
        """Fill in the search text of old turns. The migration could not, as SQLite folds the case of ASCII only."""
        while rows := self._database.rows("SELECT id, body FROM turns WHERE search IS NULL LIMIT 500"):
            with self._database.transaction():
                for turn, body in rows:
                    search = json.loads(body)["content"].casefold()
                    self._database.execute("UPDATE turns SET search = ? WHERE id = ?", search, turn)

    def _match(self, conversation: Conversation, hits: list[int], needle: str) -> ConversationMatch:
        if not hits:
            return ConversationMatch(conversation=conversation, count=0)
        tree = TurnTree(self._database, conversation.id)
        in_view = {side.id for node in tree.line() for side in tree.sides(node)}
        turn = next((hit for hit in hits if hit in in_view), hits[0])
        ((body,),) = self._database.rows("SELECT body FROM turns WHERE id = ?", turn)
        excerpt = _excerpt(json.loads(body)["content"], needle)
        return ConversationMatch(
            conversation=conversation, count=len(hits), turn=turn, replaced=turn not in in_view, excerpt=excerpt
        )


def asked_of(reply: Turn) -> str:
    """Return a reply's target. Old turns have none stored, so they give the archetype that answered."""
    return reply.target or (reply.reply.archetype if reply.reply else "")


def _failed(turn: Turn) -> bool:
    return turn.reply is not None and turn.reply.error is not None


def _listed(row: sqlite3.Row) -> Conversation:
    return Conversation(**{**dict(row), "targets": json.loads(row["targets"])})


def _title_from(turns: Sequence[Turn]) -> str:
    typed, attachments = split_attachments(next((turn.content for turn in turns if turn.role == "user"), ""))
    text = " ".join((typed.strip() or ", ".join(attachment.name for attachment in attachments))[:1000].split())
    return text if len(text) <= TITLE_LENGTH else textwrap.wrap(text, TITLE_LENGTH - 1)[0] + "…"


def _excerpt(content: str, needle: str) -> str:
    # Folding can lengthen a text, as with ß, so the place is counted again in the original.
    folded, found = content.casefold().find(needle), 0
    while folded > 0:
        folded -= len(content[found].casefold())
        found += 1
    start = max(found - _EXCERPT_BEFORE, 0)
    end = start + _EXCERPT_LENGTH
    return "…" * (start > 0) + " ".join(content[start:end].split()) + "…" * (end < len(content))
