"""Normalizes providers' and trainers' messages: content parts, tool blocks, loss flags and finish reasons."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from ...common.endings import cut_off
from ...common.text import column_key, keyed
from .messages import Message, Messages, role_of
from .values import BadRowError, Fields, first_of, is_blank, text

Piece = tuple[str, Any]
"""Text, and its weight."""

_BETWEEN_PARTS = "\n"
_KINDS = {
    "text": ("text", "inputtext", "outputtext", "refusal"),
    "thought": ("thinking", "reasoning", "redactedthinking"),
    "call": ("toolcall", "tooluse", "functioncall"),
    "result": ("toolresult", "toolresponse", "functionresponse", "functioncalloutput"),
}
_KIND_OF = {spelling: kind for kind, spellings in _KINDS.items() for spelling in spellings}
_MEDIA = {"inlinedata", "filedata", "image", "assetpointer"}
TRAIN_FLAGS = ("train", "training", "trainable", "dotrain", "lossweight")
_WEIGHTS = (*TRAIN_FLAGS, "weight", "loss", "lossmask", "lossscale", "steplossmask", "computeloss", "learn")
_MASKS = ("masked", "mask", "ignore", "noloss", "donottrain")
_SWITCH = {"true": 1, "yes": 1, "1": 1, "1.0": 1, "false": 0, "no": 0, "0": 0, "0.0": 0}
_CONTENT = ("content", "value", "text", "refusal", "parts", "message")


def join_parts(texts: Iterable[str]) -> str:
    """Join a message's text parts, in the same way for data and for API requests."""
    return _BETWEEN_PARTS.join(texts)


def switch(flag: Any) -> Any:
    """Return 1 or 0 for any spelling of yes or no, and anything else unchanged."""
    return _SWITCH.get(str(flag).strip().lower(), flag)


def _weight(fields: Fields, otherwise: Any = 1) -> Any:
    said = [switch(fields[key]) for key in _WEIGHTS if not is_blank(fields.get(key))]
    said += [0 for key in _MASKS if switch(fields.get(key)) == 1]
    return 0 if 0 in said else next((weight for weight in said if weight != 1), 1 if said else otherwise)


def speaker(fields: Fields) -> Any:
    who = first_of(fields, "role", "from", "author", "sender", "speaker", "type")
    return who.get("role") if isinstance(who, dict) else who


def is_message(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    fields = keyed(item)
    said = not fields.keys().isdisjoint(("content", "value", "parts", "toolcalls", "functioncall"))
    return said and role_of({"role": speaker(fields)}) is not None


def _part(part: Any) -> tuple[str | None, Fields]:
    """Return a part's kind and its fields. Gemini's and Bedrock's have no type, but a key that gives it."""
    if not isinstance(part, dict):
        return None, {}
    fields = keyed(part)
    if "type" in fields:
        return _KIND_OF.get(column_key(str(fields["type"])[:80]), "other"), fields
    for key, inner in fields.items():
        if _KIND_OF.get(key) in ("call", "result") and isinstance(inner, dict):
            return _KIND_OF[key], keyed(inner)
    if "text" in fields and fields.keys() <= {"text", "thought", "thoughtsignature", *_WEIGHTS}:
        return "thought" if fields.get("thought") else "text", fields
    return ("other", {"type": min(media)}) if (media := _MEDIA & fields.keys()) else (None, {})


def _parts(content: Any) -> list[tuple[str | None, Fields]]:
    """Return the content's parts, or none if it is text or a JSON structure that is itself the reply."""
    if isinstance(content, dict) and content.keys() == {"type", "text"}:
        content = [content]
    found = list(map(_part, content)) if isinstance(content, list) else []
    return found if all(kind for kind, _ in found) else []


def _said(part: Fields) -> str:
    return str(first_of(part, "text", "value", "refusal", "thinking", "reasoning", "content") or "")


def plain_text(content: Any) -> Any:
    """Join parts that are all text. Anything else is returned unchanged."""
    parts = _parts(content["parts"] if isinstance(content, dict) and "parts" in content else content)
    if parts and all(kind == "text" for kind, _ in parts):
        return join_parts(_said(part) for _, part in parts)
    return content


def tool_call(fields: Fields) -> Any:
    if (inner := first_of(fields, "value", "toolcall", "function")) is not None:
        call = {"function": inner}
    else:
        arguments = first_of(fields, "arguments", "args", "input", "parameters")
        call = {"name": first_of(fields, "name", "toolname"), "arguments": arguments}
    return call | {"id": first_of(fields, "callid", "toolcallid", "tooluseid", "id")}


def _tool_result(fields: Fields, what: str) -> Message:
    said = plain_text(first_of(fields, "content", "output", "result", "response", "value", "text"))
    if isinstance(said, dict) and said.keys() == {"type", "value"}:
        said = said["value"]
    if any(part.get("type") == "image" for _, part in _parts(said)):
        raise BadRowError(f"{what} has images or sound, and only text can be learned")
    call = first_of(fields, "tooluseid", "toolcallid", "callid", "id")
    return {"role": "tool", "content": said, "name": first_of(fields, "name", "toolname"), "tool_call_id": call}


def _by_offsets(said: str, spans: Any, weight: Any, what: str) -> list[Piece]:
    """Split a reply by Axolotl's `train_detail`, whose end offsets are inclusive."""
    try:
        marks = [(int(span["begin_offset"]), int(span["end_offset"]) + 1, _weight(keyed(span))) for span in spans]
    except (TypeError, KeyError, ValueError, OverflowError):
        raise BadRowError(f"the train_detail of {what} is not a list of begin_offset, end_offset and train") from None
    rest = 0 if any(mark[2] for mark in marks) else weight
    edges = sorted({0, len(said), *(min(max(edge, 0), len(said)) for mark in marks for edge in mark[:2])})
    return [
        (said[start:end], next((own for first, last, own in marks if first <= start < last), rest))
        for start, end in itertools.pairwise(edges)
    ]


def _in_pieces(reply: Message, pieces: list[Piece]) -> Messages:
    """Split a partly masked reply into a message for each segment. All but the first are marked `continues`."""
    segments: Messages = []
    for said, weight in pieces:
        if segments and (said.isspace() or segments[-1]["weight"] == weight):
            segments[-1]["content"] += said
        elif said.strip():
            segments.append({"role": "assistant", "content": said, "weight": weight, "continues": bool(segments)})
    if len(segments) < 2:
        return [reply | {"weight": segments[0]["weight"]} if segments else reply]
    segments[0]["reasoningcontent"] = first_of(reply, "reasoningcontent", "reasoning", "thinking")
    segments[-1]["toolcalls"] = reply.get("toolcalls")
    return segments


def _plain(item: Fields, what: str) -> Messages:
    fields = keyed(item)
    if "role" not in fields and (kind := _part(item)[0]) in ("call", "result") and "type" in fields:
        # OpenAI's Responses list calls and results beside the messages.
        return [_tool_result(fields, what) if kind == "result" else {"role": "toolcall", "content": tool_call(fields)}]
    content = first_of(fields, *_CONTENT)
    if isinstance(listed := fields.get("parts"), list) and content is listed:
        content = [{"text": part} if isinstance(part, str) else part for part in listed]
    message = {key: value for key, value in fields.items() if key not in (*_CONTENT, *_WEIGHTS)}
    # Gemini's may leave the user's role out.
    message |= {"role": speaker(fields) or ("user" if "parts" in fields else None), "content": content}
    role, weight, parts = role_of(message), _weight(fields), _parts(content)
    if other := next((part for kind, part in parts if kind == "other"), None):
        if role == "tool":
            # A tool's result may be any JSON, such as a list of things that have a type.
            return [message]
        raise BadRowError(f"{what} has a part of type {str(other['type'])[:40]!r}, and only text can be learned")
    results = [_tool_result(part, what) for kind, part in parts if kind == "result"]
    pieces = [(_said(part), _weight(part, weight)) for kind, part in parts if kind == "text"]
    if parts:
        message["content"] = join_parts(said for said, _ in pieces)
        pieces = [(_BETWEEN_PARTS * bool(place) + said, own) for place, (said, own) in enumerate(pieces)]
    if role != "assistant":
        return [*results, message | {"weight": weight}] if pieces or not results else results
    if thoughts := [_said(part) for kind, part in parts if kind == "thought"]:
        message["reasoningcontent"] = first_of(fields, "reasoningcontent") or join_parts(thoughts)
    if calls := [tool_call(part) for kind, part in parts if kind == "call"]:
        message["toolcalls"] = first_of(fields, "toolcalls") or calls
    if spans := first_of(fields, "traindetail", "traindetails", "trainingdetail"):
        pieces = _by_offsets(text(message["content"], what), spans, weight, what)
    if cause := cut_off(fields):
        return [message | {"weight": 0, "cut": cause}, *results]
    return [*_in_pieces(message | {"weight": weight}, pieces if weight else []), *results]


def is_plain(item: Any) -> bool:
    """Tell whether a message has only a role and a text."""
    if type(item) is not dict or len(item) != 2:
        return False
    return type(item.get("content") if "role" in item else item.get("value") if "from" in item else None) is str


def plain_messages(items: Any) -> Any:
    """Normalize messages for `conversation`. Invalid ones are left as they are, for it to report."""
    items = [items] if isinstance(items, dict) else items
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        return items
    messages: Messages = []
    for number, item in enumerate(items, start=1):
        messages += [item] if is_plain(item) else _plain(item, f"message {number}")
    return messages


def require_finished(fields: Mapping[str, Any]) -> None:
    if cause := cut_off(fields):
        raise BadRowError(f"its reply was cut off: {cause}")
