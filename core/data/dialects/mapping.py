"""Which column plays which role, and the kind of data that this makes."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...schema.data import ROLES, Kind
from .. import column_names as words
from ..readers.records import column_key
from .messages import conversation, holds_messages
from .values import BadRowError, is_blank, is_missing, reward

Roles = dict[str, str]
"""Role -> column, as the file spells it."""


def kind_of(roles: Mapping[str, str]) -> Kind | None:
    """None if the roles do not make a whole row."""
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
    """A `label` or `score` column may as well hold a topic."""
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

    def cast(role: str, *choices: Sequence[str]) -> bool:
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
    if not roles and cast("messages", *([key] for key in words.TRAJECTORY)):
        return roles
    cast("system", words.SYSTEM)
    if cast("chosen", words.CHOSEN) | cast("rejected", words.REJECTED):
        cast("prompt", words.PROMPT[:1], words.PROMPT, words.MESSAGES, words.LIKE_PROMPT)
        # Two bare replies beside an unknown column: that may well be their prompt.
        if "prompt" not in roles and not given and free.keys() - set(words.METADATA):
            reply = sample.get(roles.get("chosen", ""))
            ambiguous |= isinstance(reply, str) and not holds_messages(reply) and "Human: " not in reply
    elif "text" not in roles:
        if "prompt" in roles or not cast("messages", words.MESSAGES):
            cast("response", words.RESPONSE)
            cast("prompt", words.PROMPT, words.LIKE_PROMPT)
            cast("response", words.LIKE_RESPONSE)
        elif _awaits_reply(sample.get(roles["messages"])):
            cast("response", words.RESPONSE)
        if kind_of(roles) == "chat":
            cast("reward", *([key] for key in words.REWARD if key in free and _could_be_reward(key, sample[free[key]])))
    if not given and kind_of(roles) in ("prompts", None) and "chosen" not in roles:
        return {} if ambiguous else _without_reply(sample, roles)
    return {} if ambiguous or not kind_of(roles) else {role: roles[role] for role in ROLES if role in roles}


def _without_reply(sample: Mapping[str, Any], roles: Roles) -> Roles:
    """Prompts or raw text, unless some other column might be the reply."""
    prompt = column_key(roles.get("prompt", ""))
    others = [name for name in sample if column_key(name) not in (*words.METADATA, *words.SYSTEM)]
    if len(others) == 1 and column_key(others[0]) in words.TEXT and not holds_messages(sample[others[0]]):
        return {"text": others[0]}
    # TRL's prompt files carry further columns for their rewards.
    return roles if kind_of(roles) == "prompts" and (prompt == "prompt" or len(others) == 1) else {}
