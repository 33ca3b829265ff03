"""Column maps: which column has which role, the kind of data that this makes, and how a role's value is read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...common.text import column_key, keyed
from ...schema.data import JOIN, ROLES, Kind
from .. import column_names as words
from .messages import conversation, holds_messages
from .values import BadRowError, is_blank, is_missing, reward, structure, text

Roles = dict[str, str]
"""Role -> column, as the file spells it."""
_INDEX = re.compile(r"\[(-?\d+)\]")
_PLACE = re.compile(r"-?\d{1,9}")
_QUOTED_CHARACTERS = 40
_MOST_FIELDS = 20


def kind_of(roles: Mapping[str, str]) -> Kind | None:
    """Return the kind of row that these roles make, or None if they are incomplete."""
    if "chosen" in roles or "rejected" in roles:
        return "preference" if {"chosen", "rejected"} <= roles.keys() else None
    if "messages" in roles or {"prompt", "response"} <= roles.keys():
        return "scored" if "reward" in roles or is_trajectory(roles) else "chat"
    if "response" in roles or "reward" in roles:
        return None
    return "prompts" if "prompt" in roles else "text" if "text" in roles else None


def is_trajectory(roles: Mapping[str, str]) -> bool:
    return column_key(roles.get("messages", "")) in words.TRAJECTORY


def _could_be_reward(key: str, value: Any) -> bool:
    """Tell whether a column may hold rewards. One called `label` or `score` may as well hold a topic."""
    try:
        return key == "reward" or is_missing(value) or reward(value) is not None
    except BadRowError:
        return False


def _awaits_reply(value: Any) -> bool:
    try:
        return bool(conversation(value, "")[-1]["role"] == "user")
    except BadRowError:
        return False


def guess(sample: Mapping[str, Any], given: Mapping[str, str] | None = None) -> Roles:
    """Fill in the roles from a record's column names. Empty where more than one reading is plausible."""
    roles = dict(given or {})
    taken = set(map(column_key, roles.values()))
    free = {key: name for name in sample if (key := column_key(name)) not in taken}
    ambiguous = False

    def assign(role: str, *choices: Sequence[str]) -> bool:
        nonlocal ambiguous
        for names in choices:
            found = [key for key in names if key in free]
            if found and role not in roles:
                # A repeated header is renamed "prompt (2)".
                ambiguous |= len(found) > 1 or f"{found[0]}2" in free
                roles[role] = free.pop(found[0])
        return role in roles

    # A column called `steps` or `chat` may be just a count or a note.
    for key in [key for key in (*words.TRAJECTORY, *words.MESSAGES[1:]) if key in free]:
        value = sample[free[key]]
        if not is_blank(value) and not (isinstance(value, dict | list) or str(value).lstrip().startswith(("[", "{"))):
            del free[key]
    if not {"trajectoryid", "totalreward"} & free.keys():
        free.pop("steps", None)
    if not roles and assign("messages", *([key] for key in words.TRAJECTORY)):
        return roles
    assign("system", words.SYSTEM)
    if assign("chosen", words.CHOSEN) | assign("rejected", words.REJECTED):
        assign("prompt", words.PROMPT[:1], words.PROMPT, words.MESSAGES, words.LIKE_PROMPT)
        # Two bare replies beside an unknown column: that may well be their prompt.
        if "prompt" not in roles and not given and free.keys() - set(words.METADATA):
            reply = sample.get(roles.get("chosen", ""))
            ambiguous |= isinstance(reply, str) and not holds_messages(reply) and "Human: " not in reply
    elif "text" not in roles:
        if "prompt" in roles or not assign("messages", words.MESSAGES):
            assign("response", words.RESPONSE)
            assign("prompt", words.PROMPT, words.LIKE_PROMPT)
            assign("response", words.LIKE_RESPONSE)
        elif _awaits_reply(sample.get(roles["messages"])):
            assign("response", words.RESPONSE)
        if kind_of(roles) == "chat":
            scores = ([key] for key in words.REWARD if key in free and _could_be_reward(key, sample[free[key]]))
            assign("reward", *scores)
    if not given and kind_of(roles) in ("prompts", None) and "chosen" not in roles:
        return {} if ambiguous else _without_reply(sample, roles)
    return {} if ambiguous or not kind_of(roles) else {role: roles[role] for role in ROLES if role in roles}


def _without_reply(sample: Mapping[str, Any], roles: Roles) -> Roles:
    """Read the columns as prompts or as raw text, unless another column might be the reply."""
    prompt = column_key(roles.get("prompt", ""))
    others = [name for name in sample if column_key(name) not in (*words.METADATA, *words.SYSTEM)]
    if len(others) == 1 and column_key(others[0]) in words.TEXT and not holds_messages(sample[others[0]]):
        return {"text": others[0]}
    # TRL's prompt files carry further columns for their rewards.
    return roles if kind_of(roles) == "prompts" and (prompt == "prompt" or len(others) == 1) else {}


def paths(name: str) -> list[tuple[str, list[str]]]:
    """Return each way to read a name as a column key and a path inside it, since a column's name may have dots."""
    steps = _INDEX.sub(r".\1", name).split(".")
    return [(column_key(".".join(steps[:end])), steps[end:]) for end in range(len(steps), 0, -1)]


def _step(value: Any, step: str) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = structure(value, f"the cell that should hold '{step}'")
    if isinstance(value, dict):
        return value[step] if step in value else keyed(value).get(column_key(step))
    if isinstance(value, list) and _PLACE.fullmatch(step) and -len(value) <= int(step) < len(value):
        return value[int(step)]
    return None


class ColumnSelector:
    """Reads one role's value: a column, a field inside one (`input.messages`, `turns.0`), or several, joined."""

    def __init__(self, name: str) -> None:
        self._key = column_key(name)
        self._parts = [paths(part) for part in name.split(JOIN)]
        self.keys = {self._key, *(key for part in self._parts for key, _ in part)}
        """The keys of the columns that it may read."""
        self.is_plain = len(self._parts) == len(self._parts[0]) == 1

    def value(self, fields: Mapping[str, Any]) -> Any:
        if self._key in fields:
            return fields[self._key]
        found = []
        for part in self._parts:
            key, steps = next(((key, steps) for key, steps in part if key in fields), part[0])
            cell = fields.get(key)
            for step in steps:
                cell = _step(cell, step)
            if key in words.PROMPT and is_blank(cell):
                # A passage is no prompt without its question.
                return None
            found.append(cell)
        return found[0] if len(found) == 1 else _joined(found)


def _joined(cells: list[Any]) -> str:
    texts = []
    for cell in (cell for cell in cells if not is_blank(cell)):
        if holds_messages(cell):
            raise BadRowError("a list of messages cannot be joined to other columns")
        is_lines = isinstance(cell, list) and all(isinstance(item, str) for item in cell)
        texts.append("\n".join(cell) if is_lines else text(cell, ""))
    # A question may already quote its passage.
    quoted = [one for one in texts if len(one) >= _QUOTED_CHARACTERS and any(one in o and one != o for o in texts)]
    return "\n\n".join(one for one in texts if one not in quoted)


def nested_fields(record: Mapping[str, Any], depth: int = 2) -> Iterator[str]:
    """Yield the names of the fields inside a record's objects."""
    for name, value in record.items():
        if isinstance(value, dict) and depth and len(value) <= _MOST_FIELDS:
            yield from (f"{name}.{inner}" for inner in (*value, *nested_fields(value, depth - 1)))
