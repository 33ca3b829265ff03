"""Records as conversations, given which column plays which role."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..schema.errors import InvalidInputError, did_you_mean

Messages = list[dict[str, Any]]

_PAIRS = [
    (prompt, response)
    for prompt in ("prompt", "question", "input", "text", "message")
    for response in ("response", "completion", "answer", "output", "label", "category", "queue")
]


class BadRowError(Exception):
    """The message completes "Row 7 was skipped because…"."""


def guess_map(columns: Sequence[str]) -> dict[str, str]:
    """Empty unless exactly one reading is plain."""
    named = {column.lower(): column for column in columns}
    if "messages" in named:
        return {"messages": named["messages"]}
    pairs = [pair for pair in _PAIRS if set(pair) <= named.keys()]
    if len(pairs) != 1:
        return {}
    system = {"system": named["system"]} if "system" in named else {}
    return {**system, "prompt": named[pairs[0][0]], "response": named[pairs[0][1]]}


def resolve_map(name: str, columns: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    listing = f"Its columns are: {', '.join(columns)}."
    for column in given.values():
        if column not in columns:
            raise InvalidInputError(f"{name} has no column '{column}'.{did_you_mean(column, columns)} {listing}")
    complete = "messages" in given or {"prompt", "response"} <= given.keys()
    guessed = {} if complete else {r: c for r, c in guess_map(columns).items() if c not in given.values()}
    chosen = {**guessed, **given}
    if "messages" not in chosen and not {"prompt", "response"} <= chosen.keys():
        raise InvalidInputError(
            f"Cannot tell which columns of {name} hold the prompt and the response. {listing} "
            "Name them, as in --map prompt=COLUMN --map response=COLUMN."
        )
    return chosen


def to_messages(record: Mapping[str, Any], columns: Mapping[str, str]) -> Messages:
    if "messages" in columns:
        messages = _conversation(record.get(columns["messages"]))
    else:
        messages = [
            {"role": "user", "content": _text(record.get(columns["prompt"]), "the prompt")},
            {"role": "assistant", "content": _text(record.get(columns["response"]), "the response")},
        ]
    if system := record.get(columns.get("system", "")):
        messages.insert(0, {"role": "system", "content": _text(system, "the system prompt")})
    return messages


def _text(value: Any, what: str) -> str:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise BadRowError(f"{what} is empty")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _conversation(value: Any) -> Messages:
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise BadRowError("its messages are not a list of objects")
    messages = []
    for number, message in enumerate(value, start=1):
        if message.get("role") not in ("system", "user", "assistant"):
            raise BadRowError(f"message {number} has the role {message.get('role')!r}")
        messages.append({"role": message["role"], "content": _text(message.get("content"), f"message {number}")})
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRowError("it has no assistant message to learn from")
    if messages[0]["role"] == "assistant":
        raise BadRowError("it opens with a reply, before any prompt")
    return messages
