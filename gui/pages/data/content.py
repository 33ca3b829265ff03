"""The texts in a row, for showing and editing them one by one."""

import json
import re
from typing import Any, NamedTuple

from greenroom.core.client import DataReport
from greenroom.core.schema.data import MODEL_WRITTEN, Content

_MESSAGE_LISTS = ("messages", "prompt", "chosen", "rejected")
# The engine gives only the start of a long record, and half a text must not pass for all of it.
WHOLE_RECORD_CHARACTERS = 1000


class Passage(NamedTuple):
    """The text at `holder[key]`."""

    title: str
    holder: dict[str, Any]
    key: str

    @property
    def text(self) -> str:
        return str(self.holder[self.key])


def _messages(content: Content) -> list[tuple[str, dict[str, Any]]]:
    """Return a row's messages, ignoring malformed ones, since the user may have typed the row as JSON."""
    lists = [(name, content[name]) for name in _MESSAGE_LISTS if isinstance(content.get(name), list)]
    return [(name, message) for name, messages in lists for message in messages if isinstance(message, dict)]


def passages(content: Content) -> list[Passage]:
    found = [Passage(key.capitalize(), content, key) for key in ("text", "response") if key in content]
    turns = []
    for number, (name, message) in enumerate(_messages(content), 1):
        speaker = f"{number}. {name if name in ('chosen', 'rejected') else message.get('role')}"
        title = f"{speaker}, with a tool call" if message.get("tool_calls") else speaker
        turns += [Passage(f"{speaker}, reasoning", message, "reasoning_content"), Passage(title, message, "content")]
    return [passage for passage in (*turns, *found) if isinstance(passage.holder.get(passage.key), str)]


def other_fields(content: Content) -> list[str]:
    """Return the names of the fields that the passages leave out."""
    keys = [*content, *(key for _, message in _messages(content) for key in message)]
    return sorted(set(keys) - {*_MESSAGE_LISTS, "role", *(passage.key for passage in passages(content))})


def mark_of(content: Content | None) -> dict[str, Any]:
    """Return a row's `model_written` mark. Empty if it has none."""
    mark = (content or {}).get(MODEL_WRITTEN)
    return mark if isinstance(mark, dict) else {}


def as_json(content: Content) -> str:
    return json.dumps(content, ensure_ascii=False, indent=2)


def _cells(source: str, columns: list[str]) -> dict[str, str]:
    """Parse the plain texts of a skipped record, which comes as a `column: value` line for each."""
    _, *parts = re.split(f"(?:^|\n)({'|'.join(map(re.escape, columns))}): ", source)
    names, values = parts[::2], parts[1::2]
    if len(source) >= WHOLE_RECORD_CHARACTERS or len(set(names)) < len(names):
        return {}
    cells = zip(names, values, strict=True)
    return {name: value for name, value in cells if value != "None" and not value.startswith(("[", "{"))}


def draft(source: str, columns: list[str], report: DataReport) -> Content:
    """Draft a repair of a skipped row: the shape of its kind, with whatever plain text its record has."""
    cells = _cells(source, columns)

    def cell(role: str) -> str:
        return cells.get(report.map.get(role, ""), "")

    def says(speaker: str, role: str) -> list[dict[str, str]]:
        return [{"role": speaker, "content": cell(role)}]

    prompt = [*(says("system", "system") if cell("system") else []), *says("user", "prompt")]
    match report.kind:
        case "text":
            return {"text": cell("text")}
        case "prompts":
            return {"prompt": prompt}
        case "preference":
            return {"prompt": prompt, **{role: says("assistant", role) for role in ("chosen", "rejected")}}
    # No reward is made up: the engine refuses the row until one is given.
    return {"messages": prompt + says("assistant", "response"), **({"reward": None} if report.kind == "scored" else {})}
