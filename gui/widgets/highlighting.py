"""Colours source code with Pygments, as HTML whose classes markdown.css styles."""

import html
import itertools
from functools import cache, lru_cache
from typing import Any

from pygments import lexers
from pygments.token import Comment, Generic, Keyword, Literal, Name, Operator, String

# Beyond these, lexing would hold up the window. Some lexers' time grows faster than a line's length.
_LONGEST_CODE, _LONGEST_LINE = 20_000, 1000
_CLASSES = {
    Comment: "comment",
    Comment.Preproc: "keyword",
    Keyword: "keyword",
    Operator.Word: "keyword",
    String: "string",
    Literal.Number: "number",
    Keyword.Constant: "number",
    Name.Builtin: "name",
    Name.Class: "name",
    Name.Decorator: "name",
    Name.Function: "name",
    Name.Tag: "name",
    Generic.Inserted: "string",
    Generic.Deleted: "deleted",
    Generic.Prompt: "comment",
}


def highlight(code: str, language: str) -> str:
    """Return code as escaped HTML, coloured if its language is known.

    An unfinished last line stays plain, so a streaming block is lexed once a line and not once a token.
    """
    lines, newline, unfinished = code.rpartition("\n")
    if not lines or len(lines) > _LONGEST_CODE:
        return html.escape(code.rstrip("\n"))
    return _coloured(lines, language.lower()) + (newline + html.escape(unfinished) if unfinished else "")


@lru_cache(maxsize=256)
def _coloured(code: str, language: str) -> str:
    if language not in _languages() or max(map(len, code.split("\n"))) > _LONGEST_LINE:
        return html.escape(code)
    tokens = list(lexers.get_lexer_by_name(language, stripnl=False).get_tokens(code + "\n"))
    # A few lexers drop or rewrite what they do not understand.
    if "".join(text for _, text in tokens) != code + "\n":
        return html.escape(code)
    parts, left = [], len(code)
    for name, run in itertools.groupby(tokens, lambda token: _class_of(token[0])):
        text = "".join(text for _, text in run)[:left]
        left -= len(text)
        parts.append(f'<span class="{name}">{html.escape(text)}</span>' if name else html.escape(text))
    return "".join(parts)


@cache
def _languages() -> frozenset[str]:
    """Return the names of Pygments' own lexers. For any other it would search the installed packages for plug-ins."""
    return frozenset(alias for _, aliases, *_ in lexers.get_all_lexers(plugins=False) for alias in aliases)


@cache
def _class_of(kind: Any) -> str:
    return "" if kind is None else _CLASSES.get(kind) or _class_of(kind.parent)
