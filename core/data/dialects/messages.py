"""Parses conversations, tool calls and tools in OpenAI's and ShareGPT's formats into one form."""

import re
from typing import Any

from ...common.text import column_key, keyed
from ..column_names import REASONING
from .values import BadRowError, first_of, is_blank, structure, text

Message = dict[str, Any]
Messages = list[Message]
"""Each has `role` and `content`. A reply may have `tool_calls`, `reasoning_content` and a `weight` of 0. One with
`continues` is a further segment of the reply before it, with another weight."""
Tools = list[dict[str, Any]]

_CALL = "functioncall"
_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "tool": ("tool", "function", "observation", "functionresponse", "toolresponse", "ipython"),
    _CALL: (_CALL, "toolcall"),
}
_ROLE_OF = {spelling: role for role, spellings in _ROLES.items() for spelling in spellings}
_ENCODED_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']""")


def holds_messages(value: Any) -> bool:
    """Tell whether a value is messages, and not plain text or a JSON structure that is itself the reply."""
    if isinstance(value, str):
        if not _ENCODED_MESSAGES.match(value):
            return False
        try:
            value = structure(value, "")
        except BadRowError:
            # A broken list of messages is a bad row, and not a text to learn.
            return str(value).lstrip().startswith("[")
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    fields = keyed(first)
    return role_of(fields) is not None and bool({"content", "value", "toolcalls", "functioncall"} & fields.keys())


def role_of(fields: dict[str, Any]) -> str | None:
    return _ROLE_OF.get(column_key(str(first_of(fields, "role", "from"))[:80]))


def conversation(value: Any, what: str) -> Messages:
    if is_blank(value):
        raise BadRowError(f"{what} is empty")
    items = structure(value, what)
    items = [items] if isinstance(items, dict) else items
    if not items or not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise BadRowError(f"{what} is not a list of messages")
    messages: Messages = []
    for number, item in enumerate(items, start=1):
        fields = keyed(item)
        message = _message(fields, f"message {number}")
        # ShareGPT gives each call a turn of its own, where templates want them on the reply that makes them.
        if role_of(fields) == _CALL and messages and messages[-1]["role"] == "assistant":
            messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", []))
        else:
            messages.append(message)
    return messages


def _message(fields: dict[str, Any], what: str) -> Message:
    role, content = role_of(fields), first_of(fields, "content", "value", "text", "refusal")
    if role is None:
        raise BadRowError(f"{what} has the unknown role {str(first_of(fields, 'role', 'from'))[:40]!r}")
    calls, reasoning = first_of(fields, "toolcalls", "functioncall"), first_of(fields, *REASONING)
    if role == _CALL:
        role, content, calls = "assistant", None, text(content, what)
    if first_of(fields, "images", "audio"):
        raise BadRowError(f"{what} has images or sound, and only text can be learned")
    if parts := as_parts(content):
        content, thought = _typed_parts(parts, what, role)
        reasoning = reasoning or thought
    may_be_empty = role in ("system", "tool") or (role == "assistant" and calls)
    message: Message = {"role": role, "content": "" if may_be_empty and is_blank(content) else text(content, what)}
    if role == "tool":
        named = {"name": fields.get("name"), "tool_call_id": fields.get("toolcallid")}
        message |= {key: str(value) for key, value in named.items() if value}
    if role == "assistant":
        if reasoning:
            message["reasoning_content"] = text(reasoning, what)
        if listed := _listed(calls, f"the tool call in {what}"):
            message["tool_calls"] = [_tool_call(call, what) for call in listed]
        if not _is_trained(first_of(fields, "weight", "train", "loss"), what):
            message["weight"] = 0
        if fields.get("continues") is True:
            message["continues"] = True
    return message


def as_parts(content: Any) -> list[dict[str, Any]]:
    """Return content as a list of typed parts, or an empty one. Bedrock's have no type, and one may come alone."""
    if isinstance(content, dict):
        return [content] if content.keys() == {"type", "text"} else []
    if not isinstance(content, list):
        return []
    return content if all(isinstance(p, dict) and ("type" in p or p.keys() == {"text"}) for p in content) else []


def _typed_parts(parts: list[dict[str, Any]], what: str, role: str) -> tuple[Any, str]:
    """Return the text and the reasoning in typed parts. After the first edition, `parts.py` has done this already."""
    said, thought = [], []
    for part in parts:
        kind = str(part.get("type", "text"))
        if kind in ("text", "input_text", "output_text", "refusal"):
            said.append(str(part.get("text") or part.get("value") or part.get("refusal") or ""))
        elif kind in ("thinking", "reasoning"):
            thought.append(str(part.get(kind) or part.get("text") or ""))
        elif role == "tool":
            # A tool's result may be any JSON, such as a list of things that have a type.
            return parts, ""
        else:
            raise BadRowError(f"{what} has a part of type {kind[:40]!r}, and only text can be learned")
    return "".join(said), "".join(thought)


def _is_trained(weight: Any, what: str) -> bool:
    if weight not in (None, 0, 1, "0", "1"):
        raise BadRowError(f"{what} has the weight {str(weight)[:40]}, which must be 0 or 1")
    return weight not in (0, "0")


def _listed(value: Any, what: str) -> list[dict[str, Any]]:
    if (found := structure(value, what)) is None:
        return []
    items = [structure(item, what) for item in found] if isinstance(found, list) else [found]
    if not all(isinstance(item, dict) for item in items):
        raise BadRowError(f"{what} is not a JSON object")
    return items


def _function(item: dict[str, Any], what: str) -> dict[str, Any]:
    function = structure(item.get("function", item), what)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRowError(f"{what} has no name")
    return function


def _tool_call(call: dict[str, Any], what: str) -> dict[str, Any]:
    function = _function(call, f"the tool call in {what}")
    # Templates encode the arguments themselves, so these must be an object and never a string.
    given = first_of(function, "arguments", "parameters", "args", "input")
    arguments = structure(given or {}, f"the arguments in {what}")
    if not isinstance(arguments, dict):
        raise BadRowError(f"the tool call's arguments in {what} are not an object")
    identity = {"id": str(call["id"])} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tools(value: Any) -> Tools:
    found = []
    for item in _listed(value, "the list of tools"):
        function = {key: field for key, field in _function(item, "a tool").items() if key != "type"}
        if isinstance(function.get("parameters"), str):
            function["parameters"] = structure(function["parameters"], "a tool's parameters")
        found.append({"type": "function", "function": function})
    return found


def trained_turns(messages: Messages) -> list[int]:
    """Return the indexes of the replies that are trained on. A first message has no prompt, so it never is."""
    return [at for at, turn in enumerate(messages) if at and turn["role"] == "assistant" and turn.get("weight", 1)]


def shared_opening(first: Messages, second: Messages) -> int:
    """Return how many messages two conversations share before the replies in which they differ."""
    limit = min(len(first), len(second)) - 1
    count = next((place for place in range(limit) if first[place] != second[place]), limit)
    while count > 0 and not first[count]["role"] == second[count]["role"] == "assistant":
        count -= 1
    return count
