"""Classifies the kind of answer that a dataset asks for, and finds the closed set of replies where it has one."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from ...common.json_replies import read_json_reply
from ...data.conversion import as_prompt
from ...data.index import RowMeta, asked_in, conversation_of
from ...data.labels import MOST_LABELS, distinct_labels, has_labels
from ...schema.archetypes import ClosedOutput
from .json_shape import schema_of
from .selection import DataSplit

AnswerKind = Literal["label", "json", "exact", "open"]
"""One of a fixed set; a JSON value; any other single right answer, such as a number; or free text."""

_MOST = 0.9
_ROWS_READ = 64
_WORDS_IN_A_SHORT_ANSWER = 4
_FINAL_ANSWER = re.compile(r"^#### *\S+\s*\Z|\\boxed\{", re.MULTILINE)
_MOST_UNSEEN = 0.05
"""The share of rows whose label occurs once estimates how often a new text needs a label that the data lacks."""
_FEW_LABELS = 12


def answer_kind(split: DataSplit) -> AnswerKind:
    rows = split.rows
    if split.table.kind in ("text", "prompts") or not rows or _has_many_right_answers(rows):
        return "open"
    replies = [str(as_prompt(content)["response"]) for content in split.some(_ROWS_READ).contents()]
    if sum(isinstance(read_json_reply(reply), dict | list) for reply in replies) >= _MOST * len(replies):
        return "json"
    if has_labels(rows):
        return "label"
    exact = [
        0 < len(reply.split()) <= _WORDS_IN_A_SHORT_ANSWER or bool(_FINAL_ANSWER.search(reply)) for reply in replies
    ]
    return "exact" if sum(exact) >= _MOST * len(replies) else "open"


def _has_many_right_answers(rows: list[RowMeta]) -> bool:
    """Tell whether the same prompts come with different replies, as for 'Name a colour'."""
    return len({(row.prompt_key, row.label) for row in rows}) > 1.5 * len({row.prompt_key for row in rows})


def closed_output(split: DataSplit, kind: AnswerKind, before: ClosedOutput | None) -> ClosedOutput | None:
    """Return the set that every reply is in, if new texts can be expected to need no other.

    `before` is that of the weights that training starts from, which the result includes.
    """
    if split.table.kind in ("text", "prompts") or split.made or _writes_more(split):
        return None
    if (before and before.json_schema) or (kind == "json" and not before):
        try:
            return ClosedOutput(json_schema=schema_of(_json_replies(split), before.json_schema if before else None))
        except (ValueError, RecursionError):
            return None
    counts, known = Counter(distinct_labels(split.rows)), set(before.labels if before else ())
    labels = known | {label for label in counts if label is not None}
    if None in counts or len(labels) > MOST_LABELS:
        return None
    if labels != known:
        once = sum(count == 1 and label not in known for label, count in counts.items())
        if (kind != "label" and not before) or once > _MOST_UNSEEN * counts.total():
            return None
        if len(labels) > _FEW_LABELS and _is_worked_out(split, labels):
            return None
    return ClosedOutput(labels=sorted(labels))


def _writes_more(split: DataSplit) -> bool:
    """Tell whether rows teach reasoning or tool calls, which a closed set would shut out."""
    rows = split.some(_ROWS_READ).contents()
    return any("tools" in row or any("reasoning_content" in turn for turn in conversation_of(row)) for row in rows)


def _slots(labels: set[str]) -> dict[str, str]:
    """Return what each reply says beyond the words that all of them begin and end with, as in a form letter."""
    words = {label: re.findall(r"-?\d[\d.,]*\b|\w+|\W", label.casefold()) for label in labels}

    def shared(lists: list[list[str]]) -> int:
        columns = zip(*lists, strict=False)
        return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, columns))

    start, end = shared(list(words.values())), shared([its[::-1] for its in words.values()])
    return {label: "".join(its[start : len(its) - end]) for label, its in words.items()}


def _is_worked_out(split: DataSplit, labels: set[str]) -> bool:
    """Tell whether replies differ by a number, or by words copied from the text. A new text may then need any other."""
    slots = _slots(labels)
    if all(type(read_json_reply(slot)) in (int, float) for slot in slots.values()):
        return True
    some = split.some(_ROWS_READ)
    asked = [asked_in(content).casefold() for content in some.contents()]
    # A prompt that lists every label offers a choice.
    copied = (
        slots[str(row.label)] in text and not all(slot in text for slot in slots.values())
        for row, text in zip(some.rows, asked, strict=True)
    )
    return sum(copied) >= _MOST * len(asked)


def _json_replies(split: DataSplit) -> Iterator[Any]:
    """Yield every reply's value. Raises `ValueError` at one that is not bare JSON."""
    for content in split.contents():
        for message in conversation_of(content):
            if message["role"] == "assistant" and message.get("weight") != 0:
                if not isinstance(value := json.loads(message["content"]), dict | list):
                    raise ValueError("It is neither an object nor an array.")
                yield value
