"""Recognizes formats by their nested fields or their cells' contents, where column names are not enough."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...common.text import column_key
from ...schema.data import JOIN, ROLES
from .. import column_names as words
from ..split_names import split_named
from .cells import VERDICTS, is_request, is_tree, lists_messages, parsed
from .mapping import Roles, guess, is_trajectory, kind_of
from .values import is_blank
from .wrapped import unwrap

_WHAT = "(messages?|responses?|outputs?|answers?|reply|completions?|conversations?|text|summary)"
_WORSE = "(rejected|reject|nonpreferred|notpreferred|dispreferred|unpreferred|lesspreferred)"
_BETTER = "(chosen|preferred|accepted|morepreferred)"
REJECTED_NAME = re.compile(f"{_WHAT}?({_WORSE}|loser|losing|worse|bad|negative){_WHAT}?")
CHOSEN_NAME = re.compile(f"{_WHAT}?({_BETTER}|winner|winning|better|good|positive){_WHAT}?")
_SCORE_LIKE = re.compile(r"#.+[!?]|(\w+ )?[-+]?\d[\d,.'\s]*")
_SURELY_REJECTED = re.compile(f"{_WHAT}?{_WORSE}{_WHAT}?")


def recognise(sample: Mapping[str, Any]) -> Roles:
    """Return the roles of a record's columns, or none if more than one reading is plausible."""
    cells = {name: cell for name, cell in sample.items() if not _names_split(name, cell)}
    names = {column_key(name): name for name in cells}
    roles = guess(cells)
    if is_trajectory(roles):
        return roles
    if kind_of(roles) != "preference":
        roles = _pair(cells, names) or _nested(cells, names, roles) or roles
    if kind_of(roles) == "chat":
        free = (names[key] for key in words.REWARD if key in names and names[key] not in roles.values())
        if scoring := next((name for name in free if _is_score(name, cells[name])), None):
            roles["reward"] = scoring
    if "systeminstruction" in names and kind_of(roles) not in (None, "text"):
        roles.setdefault("system", names["systeminstruction"])
    roles = _with_passage(roles, cells, names)
    return {role: roles[role] for role in ROLES if role in roles}


def _is_score(name: str, cell: Any) -> bool:
    """Tell whether a cell is a score. An odd first one, like `#DIV/0!`, must not make bad rows ones to imitate."""
    said = cell.strip().lower() if isinstance(cell, str) else ""
    return said in VERDICTS or (column_key(name) != "label" and bool(_SCORE_LIKE.fullmatch(said)))


def _names_split(name: str, cell: Any) -> bool:
    key = column_key(name)
    return key == words.SHEET or (key in words.SPLIT and split_named(str(cell)[:80]) is not None)


def _pair(cells: Mapping[str, Any], names: dict[str, str]) -> Roles:
    """Find a preference pair under unusual column names, or a rejected reply beside an ordinary row."""
    texts = [key for key, name in names.items() if not isinstance(cells[name], int | float)]
    worse, better = ([key for key in texts if side.fullmatch(key)] for side in (REJECTED_NAME, CHOSEN_NAME))
    if len(worse) != 1 or len(better) > 1:
        return {}
    rest = {name: cell for name, cell in cells.items() if column_key(name) not in (*worse, *better)}
    if better:
        sides = {"chosen": names[better[0]], "rejected": names[worse[0]]}
        roles = guess(rest | {side: cells[name] for side, name in sides.items()})
        if is_request(parsed(cells.get(roles.get("prompt", "")))):
            roles["messages"] = roles.pop("prompt")
        # `good` and `bad` may be counts or notes beside an ordinary row.
        is_sure = _SURELY_REJECTED.fullmatch(worse[0]) or kind_of(guess(rest)) not in ("chat", "scored")
        return roles | sides if roles and is_sure else {}
    roles = guess(rest)
    said = cells[names[worse[0]]]
    is_reply = not is_blank(said) and (worse[0] != "rejected" or not isinstance(said, str) or " " in said.strip())
    if kind_of(roles) != "chat" or not _SURELY_REJECTED.fullmatch(worse[0]) or not is_reply:
        return {}
    chosen = roles.pop("response" if "response" in roles else "messages")
    return roles | {"chosen": chosen, "rejected": names[worse[0]]}


def _nested(cells: Mapping[str, Any], names: dict[str, str], roles: Roles) -> Roles:
    def cell(key: str) -> Any:
        return parsed(cells.get(names.get(key, "")))

    if is_request(cell("request")) and "response" in names:
        return {"messages": names["request"], "response": names["response"]}
    if kind_of(roles) in ("chat", "scored"):
        return {}
    if is_tree(cell("mapping")):
        return {"messages": names["mapping"]}
    if (wrapped := unwrap(cell("text"))) and wrapped[1][-1]["role"] == "assistant" and "response" not in names:
        return {"messages" if wrapped[1][-1]["content"] else "prompt": names["text"]}
    for key in ("turns", "prompt"):
        if isinstance(turns := cell(key), list) and turns and all(isinstance(turn, str) for turn in turns):
            return {"prompt": f"{names[key]}.0"} if key == "turns" or isinstance(cells[names[key]], list) else {}
    if "question" in names and isinstance(answers := cell("answers"), dict) and isinstance(answers.get("text"), list):
        return {"prompt": names["question"], "response": f"{names['answers']}.text.0"}
    talks = [key for key in names if isinstance(cell(key), list) and lists_messages(cell(key))]
    if not roles and len(talks) == 1 and not REJECTED_NAME.fullmatch(talks[0]):
        renamed = {"messages" if column_key(name) == talks[0] else name: value for name, value in cells.items()}
        return guess(renamed) | {"messages": names[talks[0]]}
    return {}


def _repeats(cell: Any, asked: str) -> bool:
    """Tell whether a cell copies the whole row, or lists logged replies, which would give the answer away."""
    if isinstance(cell, list):
        return any(isinstance(item, dict) and "message" in item for item in cell)
    return isinstance(cell, str) and " " in asked.strip() and asked in cell


def _with_passage(roles: Roles, cells: Mapping[str, Any], names: dict[str, str]) -> Roles:
    """Add to the prompt the columns with the passage that it is about, or the options that it offers."""
    asked = cells.get(roles.get("prompt", ""), [])
    key = column_key(roles.get("prompt", ""))
    if not isinstance(asked, str | None) or lists_messages(asked) or unwrap(asked):
        return roles
    # An instruction is followed by the first of these whatever the map says.
    follows = [found for found in words.INSTRUCTION_INPUT if found in names][:1] if key == "instruction" else []
    # Beside `input` or `message`, a column called `text` is more likely a copy of the whole row.
    passages = [found for found in words.PASSAGE if key in ("question", "query") or found not in ("text", "content")]

    def present(keys: Sequence[str]) -> list[str]:
        free = (names[k] for k in keys if k in names and k not in follows and names[k] not in roles.values())
        return [name for name in free if not lists_messages(cells[name]) and not _repeats(cells[name], asked or "")]

    return roles | {"prompt": JOIN.join([*present(passages), roles["prompt"], *present(words.AFTER_PROMPT)])}
