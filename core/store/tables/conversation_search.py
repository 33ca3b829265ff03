"""Finding text in saved conversations, whatever its case."""

import json
from collections import defaultdict

from ...common.errors import InvalidInputError
from ...schema.chat import Conversation, ConversationMatch
from ..database import Database
from .turn_tree import read_tree

_EXCERPT_BEFORE, _EXCERPT_LENGTH = 12, 120


def search_among(
    database: Database, listed: list[Conversation], text: str, limit: int | None
) -> list[ConversationMatch]:
    if not (needle := text.strip().casefold()):
        raise InvalidInputError("There is nothing to search for. Give a word or a phrase.")
    _index_old_turns(database)
    hits = defaultdict(list)
    with database.transaction():
        sql = "SELECT conversation, id FROM turns WHERE instr(search, ?) ORDER BY id"
        for conversation, turn in database.rows(sql, needle):
            hits[conversation].append(turn)
        found = [one for one in listed if one.id in hits or needle in one.title.casefold()]
        return [_match(database, one, hits[one.id], needle) for one in found[:limit]]


def _index_old_turns(database: Database) -> None:
    """The migration could not, as SQLite folds the case of ASCII alone."""
    while rows := database.rows("SELECT id, body FROM turns WHERE search IS NULL LIMIT 500"):
        with database.transaction():
            for turn, body in rows:
                search = json.loads(body)["content"].casefold()
                database.execute("UPDATE turns SET search = ? WHERE id = ?", search, turn)


def _match(database: Database, conversation: Conversation, hits: list[int], needle: str) -> ConversationMatch:
    if not hits:
        return ConversationMatch(conversation=conversation, count=0)
    tree = read_tree(database, conversation.id)
    in_view = {side.id for node in tree.line() for side in tree.sides(node)}
    turn = next((hit for hit in hits if hit in in_view), hits[0])
    ((body,),) = database.rows("SELECT body FROM turns WHERE id = ?", turn)
    excerpt = _excerpt(json.loads(body)["content"], needle)
    return ConversationMatch(
        conversation=conversation, count=len(hits), turn=turn, replaced=turn not in in_view, excerpt=excerpt
    )


def _excerpt(content: str, needle: str) -> str:
    # Folding can lengthen a text, as with ß, so the place is counted again in the original.
    folded, found = content.casefold().find(needle), 0
    while folded > 0:
        folded -= len(content[found].casefold())
        found += 1
    start = max(found - _EXCERPT_BEFORE, 0)
    end = start + _EXCERPT_LENGTH
    return "…" * (start > 0) + " ".join(content[start:end].split()) + "…" * (end < len(content))
