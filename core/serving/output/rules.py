"""Builds a Lark grammar for llguidance, with a model's tags as its tokens."""

import json
import re

from ...data.rendering import Renderer
from ...data.reply_frames import THINK_TAGS
from .reasoning import prompt_ending
from .response_templates import mark_tokens

_TERMINALS = ("TEXT: /(?s:.*)/", r"PROSE: /\s*[^\s{](?s:.*)/", r"GAP: /\n{1,2}/")


class Rules:
    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._tokens = {mark: token for token, mark in mark_tokens(renderer.tokenizer).items()}
        self._marks = re.compile(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})")
        self._named: dict[tuple[str, str], str] = {}
        self.lines = list(_TERMINALS)
        self.header = self.literal(renderer.frame.answer)
        """What the model writes before an answer."""

    def define(self, name: str, body: str, option: str = "") -> str:
        self.lines.append(f"{name}{option}: {body}")
        return name

    def rule(self, body: str, option: str = "") -> str:
        """Return the name of a rule with this body, defining it if there is none."""
        if (body, option) not in self._named:
            self._named[body, option] = self.define(f"rule_{len(self._named)}", body, option)
        return self._named[body, option]

    def literal(self, text: str) -> str:
        """Write fixed text in the grammar. To llguidance a tag that is a token is no text."""
        pieces = filter(None, self._marks.split(text))
        return " ".join(f"<[{self._tokens[piece]}]>" if piece in self._tokens else quoted(piece) for piece in pieces)

    def text_through(self, ending: str) -> str:
        """Return the rule for any text up to and including the first `ending`."""
        first = next(filter(None, self._marks.split(ending)))
        text = self.rule(f"TEXT {self.literal(first)}", "" if first in self._tokens else "[lazy]")
        return f"{text} {self.literal(ending.removeprefix(first))}"

    def thought(self, prompt: list[int]) -> str:
        """Return the rule that lets a model reason freely before the constraint applies."""
        frame, ending = self._renderer.frame, prompt_ending(self._renderer.tokenizer, prompt)
        opened = frame.is_opened(ending)
        has_tags = frame is not THINK_TAGS or frame.opening in self._tokens or frame.closing in self._renderer.template
        if self._renderer.answers_at_once(ending) or not (opened or has_tags):
            return ""
        rest = self.text_through(frame.closing) + ("" if frame.answer else " GAP?")
        return rest if opened else f"({self.literal(frame.opening)} {rest})?"


def quoted(*pieces: str) -> str:
    return " ".join(json.dumps(piece, ensure_ascii=False) for piece in pieces)
