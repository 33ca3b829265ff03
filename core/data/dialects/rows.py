"""Converts one record to rows, under a column map."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import to_json

from ...common.endings import ENDING_KEYS, HOLDER_KEYS
from ...common.text import column_key, keyed
from ...schema.data import MODEL_WRITTEN, PASSAGE_COLUMNS, Content
from .. import column_names as words
from ..readers.records import WrittenFloat
from . import trajectories
from .cells import is_request, make_plain, parsed
from .mapping import ColumnSelector, is_trajectory, kind_of
from .messages import Messages, as_parts, conversation, holds_messages, shared_opening, tools, trained_turns
from .parts import TRAIN_FLAGS, is_plain, require_finished, switch
from .values import BadRowError, first_of, is_blank, reward, structure, text
from .wrapped import TemplateMarkup, unwrap

_RESERVED = {"prompt", "messages", "chosen", "rejected"}
"""A prompt file's further columns are kept, but not under the names that tell one kind of row from another."""
_FORMATS = {"mapping": "ChatGPT conversations", "contents": "Gemini conversations", "request": "logged model calls"}
_MEDIA = {"image", "images", "audio", "audios", "video", "videos"}
_MODEL_WRITTEN = column_key(MODEL_WRITTEN)
_PLAIN = re.compile(r"\s*[^\s<\[{]").match
_REFERENCES = {*words.RESPONSE, *words.LIKE_RESPONSE, "reference"}
_TRANSCRIPT_TURN = re.compile(r"(?:^|\n\n)(Human|Assistant): ")


class Dialect:
    """Converts records to rows under one map. The first edition has plain columns only, and takes cells as given."""

    def __init__(self, roles: Mapping[str, str], first_edition: bool = False) -> None:
        kind = kind_of(roles)
        assert kind, "a map is resolved before it is used"
        self.kind, self._first_edition = kind, first_edition
        self._is_trajectory = is_trajectory(roles)
        self._columns = {role: column_key(name) for role, name in roles.items()}
        selectors = {} if first_edition else {role: ColumnSelector(name) for role, name in roles.items()}
        self._selectors = {role: selector for role, selector in selectors.items() if not selector.is_plain}
        mapped = set(self._columns.values())
        within = {key for selector in self._selectors.values() for key in selector.keys}
        # A column that the map gives a role is not also read for what its name suggests.
        self._companions = set(words.COMPANIONS) - mapped
        if kind == "chat":
            self._companions |= {_MODEL_WRITTEN} - mapped
        asking = self._selectors["prompt"].keys if "prompt" in self._selectors else {self._columns.get("prompt")}
        if "instruction" in asking:
            self._companions |= set(words.INSTRUCTION_INPUT) - mapped - within
        self._read = mapped | self._companions
        has_reply = kind not in ("prompts", "text")
        self._flags = set(TRAIN_FLAGS) - mapped if has_reply and not first_edition else set()
        self._marks = (ENDING_KEYS | HOLDER_KEYS | self._flags) - mapped if self._flags else frozenset()
        self._used = self._read | within | (self._marks - HOLDER_KEYS)
        self._media = set() if kind == "text" else _MEDIA - self._read - within
        self._beyond_cells = self._companions | self._marks | self._media
        self.format = _FORMATS.get(self._columns.get("messages", ""))
        has_simple_roles = roles.keys() in ({"prompt", "response"}, {"messages"})
        self._is_simple = kind == "chat" and not self._selectors and has_simple_roles

    def unused(self, columns: list[str]) -> list[str]:
        if self._is_trajectory or self.kind == "prompts" or self._columns.get("messages") in ("mapping", "request"):
            return []
        if self.kind == "text" and columns == PASSAGE_COLUMNS:
            return []
        return [name for name in columns if column_key(name) not in (*self._used, *words.METADATA)]

    def name(self, columns: list[str]) -> str:
        keys = set(map(column_key, columns))
        if self._is_trajectory or (self.kind == "scored" and {"messages", "metadata"} <= keys):
            return "elizaOS trajectories"
        if self.format:
            return self.format
        if self.kind == "scored":
            return "npcpy traces" if "taskprompt" in keys else "scored replies"
        if self.kind != "chat":
            return {"preference": "preference pairs", "prompts": "prompts only", "text": "raw text"}[self.kind]
        if "messages" in self._columns:
            return "ShareGPT conversations" if self._columns["messages"] == "conversations" else "OpenAI messages"
        return "Alpaca instructions" if self._columns["prompt"] == "instruction" else "prompts and responses"

    def rows(self, record: Mapping[str, Any]) -> Iterator[Content | BadRowError]:
        fields = keyed(record)
        try:
            if self._is_simple and self._beyond_cells.isdisjoint(fields) and (simple := self._simple(fields)):
                yield {"messages": simple}
                return
            members = trajectories.members_of(fields) if self._is_trajectory else None
            if members is None:
                yield self._row(record, fields)
        except BadRowError as error:
            yield error
            return
        for number, member in enumerate(members or (), start=1):
            try:
                yield _finish_scored(trajectories.trajectory_row(member, fields, self._first_edition))
            except BadRowError as error:
                yield BadRowError(f"in trajectory {number}, {error}") if "trajectories" in fields else error

    def _simple(self, fields: dict[str, Any]) -> Messages | None:
        """Return what `_row` would, but faster, for plain text, which most rows of large files are."""
        if "prompt" in self._columns:
            prompt, reply = fields.get(self._columns["prompt"]), fields.get(self._columns["response"])
            if type(prompt) is type(reply) is str and _PLAIN(prompt) and _PLAIN(reply):
                return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        elif type(items := fields.get(self._columns["messages"])) is list and items and all(map(is_plain, items)):
            messages = conversation(items, "its conversation")
            if _PLAIN(messages[0]["content"]) and trained_turns(messages):
                return messages
        return None

    def _require_trainable(self, fields: dict[str, Any], value: dict[str, Any]) -> None:
        marks = {key: parsed(fields[key]) for key in self._marks.intersection(fields)}
        if is_request(parsed(value.get("messages"))):
            marks["response"] = parsed(value.get("response"))
        require_finished(marks)
        if any(switch(marks[key]) == 0 for key in self._flags.intersection(marks)):
            raise BadRowError("it is marked as not to be trained on")

    def _row(self, record: Mapping[str, Any], fields: dict[str, Any]) -> Content:
        value = {role: fields.get(key) for role, key in self._columns.items()}
        extra = {key: fields[key] for key in self._companions & fields.keys() if not is_blank(fields[key])}
        row: Content
        wrapped = None
        if first_of(fields, *self._media.intersection(fields)):
            raise BadRowError("it has images or sound, and only text can be learned")
        if not self._first_edition:
            value |= {role: selector.value(fields) for role, selector in self._selectors.items()}
            if self._flags:
                self._require_trainable(fields, value)
            wrapped = unwrap(value.get("prompt")) if self.kind == "prompts" else None
            make_plain(value, extra, fields)
        if self.kind == "text":
            row = {"text": text(value["text"], "the text")}
        elif self.kind == "preference":
            row = _preference(value, extra)
        elif self.kind == "prompts":
            others = {name: cell for name, cell in record.items() if column_key(name) not in self._read | _RESERVED}
            others |= {name: _reference(others[name], wrapped) for name in others if column_key(name) in _REFERENCES}
            row = {"prompt": _with_system(_prompt(value, extra), value), **others}
        else:
            messages = _prompt(value, extra)
            if "response" in value:
                if "messages" in value or (len(messages) > 1 and holds_messages(value["prompt"])):
                    # Replies inside a prompt are context, as in TRL; a score is for the response alone.
                    messages = [m | {"weight": 0} if m["role"] == "assistant" else m for m in messages]
                messages += _turns(value["response"], "assistant", "the response")
            if (reasoning := first_of(extra, *words.REASONING)) and messages[-1]["role"] == "assistant":
                messages[-1].setdefault("reasoning_content", text(reasoning, ""))
            row = {"messages": _with_system(messages, value)}
            _require_reply(row["messages"])
        if self.kind != "text" and (offered := first_of(extra, "tools", "functions")) and (listed := tools(offered)):
            row["tools"] = listed
        if self.kind == "scored":
            row["reward"] = reward(value["reward"])
        if (group := first_of(extra, *words.GROUP) or trajectories.scenario_of(extra)) is not None:
            row["group"] = str(group)
        if isinstance(mark := parsed(extra.get(_MODEL_WRITTEN)), dict) and "teacher" in mark:
            row[MODEL_WRITTEN] = mark
        return _finish_scored(row) if self.kind == "scored" else row


def _reference(cell: Any, wrapped: tuple[TemplateMarkup, Messages] | None) -> Any:
    """Normalize a prompt's reference reply, which rewards compare with, as it would be for training."""
    if isinstance(cell, WrittenFloat):
        return str(cell)
    return wrapped[0].body(cell)[0] if wrapped and isinstance(cell, str) else cell


def _turns(value: Any, role: str, what: str) -> Messages:
    if holds_messages(value):
        return conversation(value, what)
    if role == "user" and value and isinstance(value, dict | list):
        raise BadRowError(f"{what} is neither text nor a list of messages")
    return [{"role": role, "content": text(value, what)}]


def _prompt(value: dict[str, Any], extra: dict[str, Any]) -> Messages:
    if "messages" in value:
        messages = conversation(value["messages"], "its conversation")
        start = int(messages[0]["role"] == "system")
        return messages[:start] + _history(extra.get("history")) + messages[start:]
    prompt = value["prompt"]
    if (addition := first_of(extra, *words.INSTRUCTION_INPUT)) is not None:
        prompt = "\n\n".join(text(part, "") for part in (prompt, addition) if not is_blank(part))
    return _history(extra.get("history")) + _turns(prompt, "user", "the prompt")


def _history(value: Any) -> Messages:
    # A column of that name may be a mere note.
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return []
    earlier = structure(value, "the history") or []
    if holds_messages(earlier):
        return conversation(earlier, "the history")
    if not isinstance(earlier, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in earlier):
        raise BadRowError("the history is not a list of [prompt, response] pairs")
    return [
        {"role": role, "content": text(said, "a turn of the history")}
        for pair in earlier
        for role, said in zip(("user", "assistant"), pair, strict=True)
    ]


def _with_system(messages: Messages, value: dict[str, Any]) -> Messages:
    """Prepend the system column, unless the conversation has its own system message."""
    if is_blank(system := value.get("system")) or messages[0]["role"] == "system":
        return messages
    content = system if as_parts(system) else text(system, "")
    return [*conversation([{"role": "system", "content": content}], "the system prompt"), *messages]


def _require_reply(messages: Messages) -> None:
    if not trained_turns(messages):
        silent = any(message.get("weight") == 0 for message in messages)
        raise BadRowError("all its replies have a weight of 0" if silent else "it has no reply that follows a prompt")


def _finish_scored(row: Content) -> Content:
    """Check a scored row, and give it a group if it has none: the answers to the same prompt."""
    _require_reply(row["messages"])
    if "group" not in row:
        prompt = row["messages"][: trained_turns(row["messages"])[0]]
        row["group"] = hashlib.sha256(unicodedata.normalize("NFC", encode(prompt).decode()).encode()).hexdigest()[:12]
    return row


def _side(value: Any, what: str) -> Messages:
    """Parse one side of a pair: a reply, or a whole conversation, which Anthropic's pairs give as one text."""
    if isinstance(value, str) and value.lstrip("\n").startswith("Human: ") and "\n\nAssistant: " in value:
        _, *parts = _TRANSCRIPT_TURN.split(value.lstrip("\n"))
        turns = [{"role": who, "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]
        return conversation(turns, what)
    return _turns(value, "assistant", what)


def _split_texts(chosen: str, rejected: str) -> tuple[Messages, Messages, Messages]:
    """Split two texts that begin with their prompt at the last space that they share."""
    end = max(map(os.path.commonprefix([chosen, rejected]).rfind, " \n"))  # noqa: RUF071 - texts, not paths
    if end <= 0:
        raise BadRowError("it has two replies and no prompt; map that column to the prompt role")
    first, second = (_turns(side[end + 1 :], "assistant", "a reply") for side in (chosen, rejected))
    return _turns(chosen[:end], "user", "the prompt"), first, second


def _preference(value: dict[str, Any], extra: dict[str, Any]) -> Content:
    chosen, rejected = (_side(value[side], f"the {side} reply") for side in ("chosen", "rejected"))
    if chosen[0]["role"] == rejected[0]["role"] == "assistant":
        if "prompt" in value or "messages" in value:
            prompt = _prompt(value, extra)
        else:
            prompt, chosen, rejected = _split_texts(chosen[0]["content"], rejected[0]["content"])
    elif shared := shared_opening(chosen, rejected):
        prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        if holds_messages(value.get("prompt")) and (own := _prompt(value, {})[0])["role"] == "system":
            value = value | {"system": own["content"]}
    else:
        raise BadRowError("its chosen and rejected conversations do not answer the same prompt")
    _require_reply(prompt + chosen)
    return {"prompt": _with_system(prompt, value), "chosen": chosen, "rejected": rejected}


def encode(content: Any) -> bytes:
    try:
        return to_json(content, inf_nan_mode="null", fallback=str)
    except ValueError:
        raise BadRowError("it holds bytes or escapes that are not valid text") from None
