"""The checks that one generated row can pass or fail by itself: its form, and its support in a passage."""

import json
import re
import unicodedata
import zlib
from collections.abc import Sequence
from typing import Any

from ...common.json_replies import NOT_JSON, read_json_reply
from ...common.text import storable
from ...data.dialects.messages import Messages, Tools
from ...data.index import asked_in
from ...rollouts.environments.tool_use import as_message
from ...rollouts.rewards.builtin import schema_validator
from ...schema.chat import Reply
from ...schema.generation import GeneratedRow

_LOOP_BYTES, _LOOP_RATIO = 200, 0.12
"""Prose compresses to about half, and a table to a fifth. A phrase that is repeated compresses to far less."""
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(rf"(?=([{_UNSPACED}]{{2}}))|(\d+(?:[.,]\d+)*)|([^\W\d_{_UNSPACED}]{{4,}})")
_STEM = 5
_LEAST_SUPPORT = 2 / 3
_FILLER = re.compile(
    "about|also|another|because|been|being|both|called|could|does|each|from|have|into|just|like|make|means|more|must|"
    "only|other|rather|same|should|some|such|than|that|their|them|then|there|these|they|this|those|used|uses|using|"
    "very|were|what|when|where|whether|which|while|will|with|would|your"
)


def label_in(text: str, labels: Sequence[str]) -> str | None:
    """Return the label that a reply gives, whatever its case, quotes or full stop. None if it says anything else."""
    if text.strip() in labels:
        return text.strip()

    def bare(one: str) -> str:
        return re.sub(r"[\s_-]+", " ", one.strip(" \n\t\"'`*.!-")).casefold()

    found = [label for label in labels if bare(label) == bare(text)]
    return found[0] if len(found) == 1 else None


def is_sound(text: Any) -> bool:
    """Tell whether a value is text that has words, decodes cleanly, and has not fallen into a loop."""
    if not isinstance(text, str) or not re.search(r"\w", text) or "\ufffd" in text or storable(text) != text:
        return False
    size = len(data := text.encode())
    return size < _LOOP_BYTES or len(zlib.compress(data)) > _LOOP_RATIO * min(size, 2000)


class ReplyFormat:
    """What a job's replies must be: one of its labels, JSON of its schema, or any sound text."""

    def __init__(self, labels: Sequence[str], schema: dict[str, Any] | None) -> None:
        self._labels = labels
        self._validator = None if schema is None else schema_validator(json.dumps(schema), "Correct it.")
        self.is_closed = bool(labels) or schema is not None

    def row(self, prompt: Messages, reply: Reply, tools: Tools | None) -> GeneratedRow:
        """Make a row of a reply, in the format's own spelling, or a dropped one that says why not."""
        question = asked_in({"prompt": prompt})
        row = GeneratedRow(prompt=prompt, question=question, reply=storable(reply.text), tools=tools, model=reply.model)
        if reply.is_cut_off:
            row.dropped = "cut"
        elif reply.tool_calls and not self.is_closed:
            row.tool_calls = as_message(reply)["tool_calls"]
        elif (text := self._clean(reply.text)) is None:
            row.dropped = "malformed"
        else:
            row.reply = text
        return row

    def _clean(self, text: str) -> str | None:
        if self._labels:
            return label_in(text, self._labels)
        if self._validator is None:
            return text.strip() if is_sound(text) else None
        value = read_json_reply(text)
        if value is NOT_JSON or not self._validator.is_valid(value):
            return None
        return written if storable(written := json.dumps(value, ensure_ascii=False)) == written else None


def _terms(text: str) -> set[str]:
    """Return a text's numbers and word stems, and its pairs of characters where a script has no spaces."""
    found = _TERM.findall(unicodedata.normalize("NFKC", text).casefold())
    telling = (term for term in found if not _FILLER.fullmatch(term[2]))
    return {pair or number.replace(",", "") or word[:_STEM] for pair, number, word in telling}


def is_circular(question: str, answer: str) -> bool:
    """Tell whether a question holds its whole answer, as in 'What if it fails?' and 'It fails.'"""
    asked, said = (" ".join(["", *re.findall(r"\w+", text.casefold()), ""]) for text in (question, answer))
    # A choice is rightly answered by a part of itself.
    return said in asked and " or " not in asked.replace(said, " ")


def is_grounded(question: str, answer: str, passage: str) -> bool:
    """Tell whether a passage has every number of an answer, and most of the words that it adds to its question."""
    known, said = _terms(passage), _terms(answer)
    if any(term[0].isdigit() for term in said - known):
        return False
    # A bare yes or no stands on its question's words.
    claimed = said - _terms(question) or said or _terms(question)
    return len(claimed & known) >= _LEAST_SUPPORT * len(claimed)
