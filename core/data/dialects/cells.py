"""Normalizes a record's cells, such as logged API requests and responses, into plain text and messages."""

import re
from typing import Any

from ...common.text import keyed
from .messages import Messages, holds_messages, role_of
from .parts import is_message, plain_messages, plain_text, speaker, tool_call
from .values import BadRowError, Fields, first_of, is_blank, structure
from .wrapped import unwrap

REPLIES = ("response", "chosen", "rejected")
VERDICTS = dict.fromkeys(("pos", "correct", "chosen", "accepted", "up", "thumbs_up", "pass"), True)
VERDICTS |= dict.fromkeys(("neg", "incorrect", "wrong", "rejected", "down", "thumbs_down", "fail"), False)
"""Words for a good or a bad reply, besides those that `values.reward` knows."""
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}(?P<mark>[,.'\s])\d{3}(?:(?P=mark)\d{3})*)(?!(?P=mark))([.,]\d+)?")


def plain_reward(cell: str) -> Any:
    """Convert a verdict to a bool, and remove a number's thousands separators where they are unambiguous."""
    found = _GROUPED.fullmatch(cell.strip())
    if found and (found[3] or found["mark"] not in ",." or found[1].count(found["mark"]) > 1):
        return found[1].replace(found["mark"], "") + (found[3] or "")
    return VERDICTS.get(cell.strip().lower(), cell)


def parsed(cell: Any) -> Any:
    """Return the list or object that a cell holds as text; else the cell."""
    try:
        return structure(cell, "") if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) else cell
    except BadRowError:
        return cell


def lists_messages(cell: Any) -> bool:
    return holds_messages(cell) or (isinstance(cell, list) and bool(cell) and is_message(cell[0]))


def is_request(cell: Any) -> bool:
    """Tell whether a cell is an API request: an object with a prompt or a conversation in it."""
    if not isinstance(cell, dict):
        return False
    fields = keyed(cell)
    return isinstance(fields.get("prompt"), str) or lists_messages(first_of(fields, "messages", "contents", "input"))


def is_tree(cell: Any) -> bool:
    """Tell whether a cell is a conversation from a ChatGPT export, which is a tree of nodes by id."""
    nodes = cell.values() if isinstance(cell, dict) else ()
    return bool(nodes) and all(isinstance(node, dict) and {"parent", "children"} & node.keys() for node in nodes)


def _branch(nodes: Fields, current: Any) -> Messages:
    """Return a ChatGPT tree's current branch, without hidden messages or its calls to its own tools."""
    path: Fields = {}
    node = str(current) if str(current) in nodes else next(reversed(nodes))
    while node in nodes and node not in path:
        path[node] = nodes[node].get("message")
        node = str(nodes[node].get("parent"))
    messages = []
    for message in (message for message in reversed(path.values()) if isinstance(message, dict)):
        content, notes = (part if isinstance(part, dict) else {} for part in map(message.get, ("content", "metadata")))
        role, said = speaker(message), content.get("parts")
        hidden = notes.get("is_visually_hidden_from_conversation") or message.get("recipient") not in (None, "all")
        if role != "tool" and not hidden and isinstance(said, list) and not all(map(is_blank, said)):
            messages.append({"role": role, "parts": said, "finish_details": notes.get("finish_details")})
    return messages


def reply_in(response: Any) -> Any:
    """Return the message in an API response. Anything else is returned unchanged."""
    if not isinstance(response, dict) or is_message(response):
        return response
    fields = keyed(response)
    if isinstance(options := first_of(fields, "choices", "candidates"), list) and isinstance(options[0], dict):
        return first_of(options[0], "message", "content", "text")
    if not {"text", "toolcalls"} & fields.keys():
        return first_of(fields, "message", "output") or response
    listed = fields.get("toolcalls")
    calls = [tool_call(keyed(c)) if isinstance(c, dict) else c for c in listed] if isinstance(listed, list) else listed
    thought = first_of(fields, "reasoningtext", "reasoning")
    reply = {"role": "assistant", "content": fields.get("text"), "tool_calls": calls}
    return reply | ({"reasoning": thought} if isinstance(thought, str) else {})


def plain_tools(offered: Any) -> Any:
    """Convert Gemini's, Anthropic's and the AI SDK's lists of tools to OpenAI's."""
    offered = parsed(offered)
    if isinstance(offered, dict) and "function" not in offered and all(isinstance(t, dict) for t in offered.values()):
        offered = [{"name": name} | tool for name, tool in offered.items()]
    if not isinstance(offered, list) or not all(isinstance(tool, dict) for tool in offered):
        return offered
    found = []
    for tool in offered:
        if isinstance(declared := keyed(tool).get("functiondeclarations"), list):
            found += declared
        else:
            found.append({"parameters" if k in ("input_schema", "inputSchema") else k: v for k, v in tool.items()})
    return found


def finished_messages(cell: Any) -> Any:
    """Return plain messages, with cut-off replies masked. Raise if the last reply was cut off."""
    messages = plain_messages(parsed(cell))
    if isinstance(messages, list) and messages and isinstance(messages[-1], dict) and "cut" in messages[-1]:
        raise BadRowError(f"its reply was cut off: {messages[-1]['cut']}")
    return messages


def _open_request(value: Fields, asking: str, extra: Fields) -> None:
    request = keyed(value[asking])
    said = first_of(request, "messages", "contents", "input", "prompt")
    value[asking] = [{"role": "user", "content": said}] if isinstance(said, str) else said
    if is_blank(value.get("system")):
        value["system"] = first_of(request, "system", "systeminstruction", "instructions")
    if request.get("tools"):
        extra.setdefault("tools", request["tools"])
    value |= {role: reply_in(parsed(value[role])) for role in REPLIES if role in value}


def _unwrap(value: Fields, asking: str) -> None:
    """Parse a prompt that has chat template markup into messages, and strip the end tokens from its replies."""
    cell = value[asking]
    if isinstance(cell, list) and cell and isinstance(cell[0], dict) and "response" not in value:
        # The template's text was put whole into a first message.
        if len(cell) <= 2 and (found := unwrap(cell[0].get("content"))):
            inner = {"messages": cell[0]["content"]}
            if len(cell) == 2 and isinstance(cell[1], dict):
                inner["response"] = cell[1].get("content")
            _unwrap(inner, "messages")
            rest = inner.get("response")
            value[asking] = inner["messages"] + (rest if isinstance(rest, list) else cell[1:])
        return
    if not (found := unwrap(cell)):
        return
    layout, messages = found
    replies = [role for role in REPLIES if isinstance(value.get(role), str)]
    begun = ""
    if messages[-1]["role"] == "assistant" and (replies or not messages[-1]["content"]):
        begun = messages.pop()["content"]
        begun += cell[len(cell.rstrip()) :] if begun else ""
    value[asking] = messages
    value |= {role: layout.replies(begun + value[role]) for role in replies}


def _whole_rejected(value: Fields) -> None:
    """Make the rejected side a whole conversation, where only the chosen side is one."""
    chosen, rejected = value["chosen"], value["rejected"]
    if not (isinstance(chosen, list) and lists_messages(chosen)) or role_of(keyed(chosen[0])) == "assistant":
        return
    if not holds_messages(rejected):
        value["rejected"] = [*chosen[:-1], {"role": "assistant", "content": rejected}]
    elif isinstance(rejected, list) and role_of(keyed(rejected[0])) == "assistant":
        value["rejected"] = [*chosen[:-1], *rejected]


def make_plain(value: Fields, extra: Fields, fields: Fields) -> None:
    """Normalize in place `value`, the cells by role, and `extra`, their companions. `fields` is the whole record."""
    asking = "messages" if "messages" in value else "prompt" if "prompt" in value else None
    if asking == "messages":
        value[asking] = parsed(value[asking])
        if is_tree(value[asking]):
            value[asking] = _branch(value[asking], fields.get("currentnode"))
    if asking and is_request(value[asking]):
        _open_request(value, asking, extra)
    if asking:
        _unwrap(value, asking)
    for role in (role for role in ("messages", "prompt", *REPLIES) if role in value):
        if role in REPLIES and (found := unwrap(value[role])):
            # Whole conversations, as pairs may give each side.
            value[role] = found[1][-1:] if role == "response" else found[1]
        elif role == "messages" or lists_messages(value[role]):
            asked_only = role == "prompt" or (role == "messages" and "response" in value)
            value[role] = plain_messages(parsed(value[role])) if asked_only else finished_messages(value[role])
    if value.get("response") == [] and not isinstance(value.get(asking or ""), list):
        # No label applies, and saying so is the reply.
        value["response"] = "[]"
    if "chosen" in value:
        _whole_rejected(value)
    if "system" in value:
        value["system"] = plain_text(value["system"])
    if isinstance(value.get("reward"), str):
        value["reward"] = plain_reward(value["reward"])
    extra |= {key: plain_tools(extra[key]) for key in ("tools", "functions") if key in extra}
    if lists_messages(extra.get("history")):
        extra["history"] = plain_messages(parsed(extra["history"]))
