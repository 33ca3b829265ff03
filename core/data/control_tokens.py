"""Keeps users' text from being read as a model's control tokens, such as the one that ends a turn.

`escape` puts a break inside each such token before the chat template sees the text, and `encode` takes the breaks out
after the template's own tokens have been matched.
"""

import functools
import itertools
import re
import secrets
from collections.abc import Collection
from typing import Any

from .dialects.messages import Message

THINK, END_THINK, CALL, END_CALL = "<think>", "</think>", "<tool_call>", "</tool_call>"

# Digits come through `tojson`, `trim` and `upper` unchanged, and no text holds these by chance.
_BREAK = str(10**24 + secrets.randbelow(10**24))
# Templates cut a message at these whether or not they are tokens.
_TAGS = (THINK, END_THINK, CALL, END_CALL, "<tool_response>", "</tool_response>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_BARRED = re.compile(r"<[|\uff5c].+>")
# Where the prompt opens the block, a reply holds only its end. A tag after a space or a quote is being talked about.
_REASONING = re.compile(
    rf"\s*{THINK}(?P<opened>.*?)(?:{END_THINK}|\Z)"
    rf"|(?P<bare>(?:(?!</?think>).)*+)(?:(?<![ `'\"]){END_THINK}|{END_THINK}(?=\n))",
    re.DOTALL,
)


def _pattern(tokens: Collection[str]) -> re.Pattern[str]:
    """Match the first character of each token, so that one inside another is found too."""
    groups = itertools.groupby(sorted(tokens), key=lambda token: token[0])
    branches = (f"{re.escape(first)}(?={'|'.join(re.escape(token[1:]) for token in group)})" for first, group in groups)
    return re.compile("|".join(branches))


def _broken(pattern: re.Pattern[str], text: str) -> str:
    return pattern.sub(rf"\g<0>{_BREAK}", text) if pattern.search(text) else text


class ControlTokens:
    """Escapes a tokenizer's special tokens, and its other added tokens that structure a conversation."""

    def __init__(self, tokenizer: Any, templates: str) -> None:
        self._tokenizer = tokenizer
        # Other added tokens are ordinary text: Gemma has `<table>`, and many have runs of spaces.
        self.by_id: dict[int, str] = {
            number: token.content
            for number, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1
            and (
                token.special
                or token.content in _TAGS
                or _BARRED.fullmatch(token.content)
                or (_BRACKETED.fullmatch(token.content) and token.content in templates)
            )
        }
        self._all = {*self.by_id.values(), *_TAGS}
        self._anywhere = self._in_replies = _pattern(self._all)

    def allow_in_replies(self, tokens: Collection[str]) -> None:
        """Name the tokens with which this model writes its reasoning and its calls."""
        self._in_replies = _pattern(self._all - {*tokens, CALL, END_CALL} | {THINK, END_THINK})

    def escape(self, value: Any) -> Any:
        """Return text, or any JSON value, with no control token left whole."""
        if isinstance(value, str):
            return _broken(self._anywhere, value)
        if isinstance(value, dict):
            return dict(zip(map(self.escape, value), map(self.escape, value.values()), strict=True))
        return list(map(self.escape, value)) if isinstance(value, list | tuple) else value

    def escape_message(self, message: Message) -> Message:
        """Escape a message. A reply keeps the tags of its leading reasoning block and of its tool calls."""
        escaped: Message = self.escape(message)
        text = message["content"]
        if message["role"] != "assistant" or escaped["content"] == text:
            return escaped
        head = ""
        if block := _REASONING.match(text):
            start, end = block.span(block.lastgroup or 0)
            head, text = text[:start] + self.escape(text[start:end]) + text[end : block.end()], text[block.end() :]
        return escaped | {"content": head + _broken(self._in_replies, text)}

    def encode(self, text: str) -> list[int]:
        """Tokenize text that may have escaped parts. No BOS is added, as a template writes its own."""
        if _BREAK not in text:
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
            return ids
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return [token for piece in text.split(_BREAK) for token in self.encode(piece)]
        (unescaper, numbers), ids = self._unescaper, []
        encoding = unescaper.encode(text, add_special_tokens=False)
        for number, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            token = numbers.get(number, number)
            if token in self.by_id and self.by_id[token] not in text[start:end]:
                # A Unigram vocabulary holds its control tokens as pieces too.
                ids += [piece.id for character in self.by_id[token] for piece in unescaper.model.tokenize(character)]
            else:
                ids.append(token)
        return ids

    @functools.cached_property
    def _unescaper(self) -> tuple[Any, dict[int | None, int]]:
        """Return a tokenizer with the same vocabulary that drops the breaks, and the true id of each added token."""
        from tokenizers import AddedToken, Tokenizer, normalizers

        backend, added = self._tokenizer.backend_tokenizer, self._tokenizer.added_tokens_decoder
        unescaper = Tokenizer(backend.model)
        steps = [normalizers.Replace(_BREAK, ""), *([] if backend.normalizer is None else [backend.normalizer])]
        unescaper.normalizer, unescaper.pre_tokenizer = normalizers.Sequence(steps), backend.pre_tokenizer
        tokens = [
            AddedToken(
                token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                # Control tokens are matched while the breaks are still there.
                normalized=token.normalized and number not in self.by_id,
            )
            for number, token in added.items()
        ]
        unescaper.add_tokens(tokens)
        return unescaper, {unescaper.token_to_id(token.content): number for number, token in added.items()}
