"""Recognizes rows whose replies are labels, and changes their labels."""

import copy
from collections.abc import Sequence

from ..common.errors import InvalidInputError, did_you_mean
from ..schema.data import Content, EditRequest
from .dialects.messages import trained_turns
from .index import RowMeta, conversation_of, is_text
from .table import DatasetTable

MOST_LABELS = 200
_MOST = 0.9


def has_labels(rows: Sequence[RowMeta]) -> bool:
    """Tell whether the replies are short and come from a small set."""
    replies = distinct_labels(rows)
    labels = [label for label in replies if label is not None]
    return len(labels) >= _MOST * len(replies) and 1 < len(set(labels)) <= min(MOST_LABELS, len(replies) / 2)


def distinct_labels(rows: Sequence[RowMeta]) -> list[str | None]:
    """Return the rows' labels, with a repeated row's once: a file of facts that is pasted twice has no classes."""
    return [label for _, label in {(row.prompt_key, row.label) for row in rows}]


def relabelled(table: DatasetTable, request: EditRequest) -> dict[int, Content]:
    """Return the new contents of the rows that a request gives another label, by position."""
    rows, labels = table.row_metas() if request.rename else [], dict(request.relabel)
    known = {row.label for row in rows if row.label is not None}
    if unknown := next((label for label in request.rename if label not in known), None):
        raise InvalidInputError(
            f"No row of {table.dataset.name} has the label {unknown!r:.130}.{did_you_mean(unknown, known)}"
        )
    labels = {
        row.position: request.rename[row.label] for row in rows if row.label and row.label in request.rename
    } | labels
    if unusable := labels.keys() - set(table.positions()):
        raise InvalidInputError(f"The row with the index {min(unusable)} is skipped or excluded. Restore it first.")
    contents = table.contents(list(labels))
    return {
        position: _with_reply(content, labels[position]) for position, content in zip(labels, contents, strict=True)
    }


def _with_reply(content: Content, reply: str) -> Content:
    changed = copy.deepcopy(content)
    if is_text(changed) or not (turns := trained_turns(conversation_of(changed))):
        raise InvalidInputError("These rows have no reply to change. Map a column to the response role.")
    conversation_of(changed)[turns[-1]]["content"] = reply.strip()
    return changed
