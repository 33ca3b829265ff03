"""Token counts of one attempt at a reply, for backends' quotas and runs' caps."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from ..schema.backends import BackendTerms
from ..schema.budget import CapReachedError

TEMPLATE_TOKENS = 64
"""For what a chat template adds of its own."""
BYTES_IN_A_TOKEN = 4


class Tokens(NamedTuple):
    prompt: int
    reply: int

    @classmethod
    def at_most(cls, prompt: object, max_tokens: int) -> "Tokens":
        """Bound a request's tokens. The tokenizer is unknown, but none makes more than a token of a byte."""
        size = len(json.dumps(prompt, ensure_ascii=False).encode(errors="replace"))
        return cls(size + TEMPLATE_TOKENS, max_tokens)

    @property
    def total(self) -> int:
        return self.prompt + self.reply


@dataclass
class MeteredCall:
    most: Tokens
    terms: BackendTerms
    sent: bool = False
    used: Tokens | None = None
    """None unless the backend has said."""

    @property
    def counted(self) -> Tokens:
        return self.most if self.used is None else self.used

    @property
    def likely_tokens(self) -> int:
        return self.most.prompt // BYTES_IN_A_TOKEN + self.most.reply


Meter = Callable[[MeteredCall], AbstractContextManager[object]]
"""Entered before each attempt, when it may wait or refuse, and left once the call says how that went."""


class RunCapError(CapReachedError):
    """A run has reached its own cap, so no other backend is tried."""
