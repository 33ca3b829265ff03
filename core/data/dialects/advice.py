"""Suggests a column map where the roles are ambiguous, and tells whether a table's first row is a header."""

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from .. import column_names as words
from ..readers.records import column_key
from ..readers.tables import known_names, numbered_columns
from .cells import lists_messages
from .formats import CHOSEN_NAME, REJECTED_NAME
from .mapping import Roles
from .values import is_blank

_ASKS = re.compile(
    "ask|question|prompt|query|request|instruction|input|customer|user|message|ticket|frage|demande|pregunta|domanda"
    "|pergunta|vraag|pytanie|soru|вопрос|问题|質問"
)
_ANSWERS = re.compile(
    "say|answer|response|reply|output|completion|label|agent|assistant|antwo|lösung|réponse|respuesta|risposta"
    "|resposta|odpowied|cevap|ответ|回答|答案"
)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_QUESTION_MARKS = ("?", "\uff1f")


def _only(names: Sequence[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _standing_out(scores: Mapping[str, float]) -> str | None:
    """Return the column with by far the highest score, if any has one."""
    first, second, *_ = [*sorted(scores.values(), reverse=True), 0, 0]
    return next(name for name in scores if scores[name] == first) if first > 1.5 * second else None


def hint(samples: Mapping[str, Sequence[Any]]) -> Roles:
    """Suggest roles for the user to confirm, from each column's name and first values, never from their order."""
    keys = {name: key for name in samples if (key := column_key(name)) not in (*words.METADATA, *words.SPLIT)}
    if list(samples) == numbered_columns(len(samples)):
        keys = dict.fromkeys(samples, "")
    cells = {name: [str(cell).strip() for cell in samples[name] if not is_blank(cell)] for name in keys}
    roles: Roles = {}

    def free() -> list[str]:
        return [name for name in keys if name not in roles.values() and not REJECTED_NAME.fullmatch(keys[name])]

    def assign(role: str, name: str | None) -> None:
        if name and role not in roles:
            roles[role] = name

    def texts() -> list[str]:
        """Return the free columns of text: not numbers, nor conversations, where nothing says which is the good one."""
        filled = (name for name in free() if cells[name] and not any(map(lists_messages, samples[name])))
        return [name for name in filled if not all(map(_NUMBER.fullmatch, cells[name]))]

    if rejected := _only([name for name in keys if REJECTED_NAME.fullmatch(keys[name])]):
        assign("chosen", _only([name for name in free() if CHOSEN_NAME.fullmatch(keys[name])]))
    reply = "chosen" if "chosen" in roles else "response"
    assign("prompt", _only([name for name in free() if keys[name] in words.PROMPT]))
    assign(reply, next((name for key in words.RESPONSE for name in free() if keys[name] == key), None))
    assign("prompt", _only([name for name in texts() if _ASKS.search(keys[name]) and not _ANSWERS.search(keys[name])]))
    assign(reply, _only([name for name in texts() if _ANSWERS.search(keys[name])]))
    asking = {name: sum(cell.endswith(_QUESTION_MARKS) for cell in cells[name]) for name in texts()}
    assign("prompt", _standing_out(asking))
    # A column of classes repeats itself.
    assign(reply, _standing_out({name: len(cells[name]) - len(set(cells[name])) for name in texts()}))
    if roles or len(free()) == 1:
        assign("prompt", _only(texts()))
    if "prompt" in roles:
        assign(reply, _only(texts()) or _only([name for name in free() if not any(map(lists_messages, samples[name]))]))
    if reply == "chosen" and rejected:
        roles["rejected"] = rejected
    is_whole = reply == "chosen" or ("prompt" in roles and (reply in roles or not free()))
    return {role: roles[role] for role in ("prompt", reply, "rejected") if role in roles} if is_whole else {}


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) >= 3 or cell.endswith((".", "!", "。", *_QUESTION_MARKS))


def is_data(first_row: Sequence[str], below: Sequence[Sequence[Any]]) -> bool | None:
    """Tell whether a table's first row is data: True if certainly, False if it has known names, else None."""
    cells = [cell.strip() for cell in first_row]
    known = known_names(cells)
    if known > 1 or not all(cells) or set(map(column_key, cells)) & set(map(column_key, numbered_columns(len(cells)))):
        return False
    # A name is not among its own column's values.
    recurs = any(cell in (str(value).strip() for value in column) for cell, column in zip(cells, below, strict=True))
    if known:
        return recurs and any(map(_is_sentence, cells))
    return (recurs and cells != list(map(str, range(len(cells))))) or None


def looks_like_data(first_row: Sequence[str], below: Sequence[Sequence[Any]]) -> bool:
    """Tell whether a first row has sentences or numbers, and no cell far shorter than its column's, as a name is."""
    lengths = [statistics.median([len(str(value)) for value in column] or [0]) for column in below]
    if any(len(cell) < min(usual, 60) / 3 for cell, usual in zip(first_row, lengths, strict=True)):
        return False
    return any(_is_sentence(cell.strip()) or _NUMBER.fullmatch(cell.strip()) for cell in first_row)
