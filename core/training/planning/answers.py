"""Classifies the kind of answer that a dataset asks for, and scores a reply against a reference."""

import json
import re
from typing import Any, Literal

from ...data.conversion import as_prompt
from ...data.index import RowMeta
from .selection import MOST_CLASSES, DataSplit

AnswerKind = Literal["label", "json", "exact", "open"]
"""One of a fixed set; a JSON value; any other single right answer, such as a number; or free text."""

_MOST = 0.9
_ROWS_READ = 64
_WORDS_IN_A_SHORT_ANSWER = 4
_FINAL_ANSWER = re.compile(r"^#### *\S+\s*\Z|\\boxed\{", re.MULTILINE)


def answer_kind(split: DataSplit) -> AnswerKind:
    rows = split.rows
    if split.table.kind in ("text", "prompts") or not rows or _has_many_right_answers(rows):
        return "open"
    replies = [str(as_prompt(content)["response"]) for content in split.some(_ROWS_READ).contents()]
    if sum(isinstance(_parsed(reply), dict | list) for reply in replies) >= _MOST * len(replies):
        return "json"
    labels = [row.label for row in rows if row.label is not None]
    if len(labels) >= _MOST * len(rows) and 1 < len(set(labels)) <= min(MOST_CLASSES, len(rows) / 2):
        return "label"
    exact = [
        0 < len(reply.split()) <= _WORDS_IN_A_SHORT_ANSWER or bool(_FINAL_ANSWER.search(reply)) for reply in replies
    ]
    return "exact" if sum(exact) >= _MOST * len(replies) else "open"


def _has_many_right_answers(rows: list[RowMeta]) -> bool:
    """Tell whether the same prompts come with different replies, as for 'Name a colour'."""
    return len({(row.prompt_key, row.label) for row in rows}) > 1.5 * len({row.prompt_key for row in rows})


def score_reply(kind: AnswerKind, reply: str, reference: str) -> float:
    """Return 1 for the right answer; for a JSON object, the share of its fields that are right."""
    if kind != "json" or (wanted := _parsed(reference)) is None:
        return float(reply.strip() == reference.strip())
    given = _parsed(reply)
    if isinstance(wanted, dict) and isinstance(given, dict) and (keys := wanted.keys() | given.keys()):
        return sum(wanted.get(key, ...) == given.get(key, ...) for key in keys) / len(keys)
    return float(given == wanted)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text.strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return None
