"""Constrained decoding with llguidance: the mask of tokens that a grammar allows next."""

import functools
from collections.abc import Iterable, Set
from typing import Any

import llguidance.hf
import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ...common.errors import InvalidInputError

# A verbose error would quote the whole grammar.
_LIMITS = LLParserLimits(verbose_errors=False)


@functools.lru_cache(maxsize=4)
def token_table(tokenizer: Any) -> LLTokenizer:
    """Build llguidance's table of each token's bytes, which takes about a second."""
    try:
        return llguidance.hf.from_tokenizer(tokenizer)
    except ValueError as error:
        raise InvalidInputError(
            f"This model's tokens cannot be read as bytes ({error}), which JSON output, forced tool calls and "
            "log-probabilities need. Leave those out, or use a model that has a tokenizer.json."
        ) from None


def is_valid(lark: str) -> bool:
    return not LLMatcher.validate_grammar_with_warnings(lark, limits=_LIMITS)[0]


def accepts(lark: str, tokenizer: Any, replies: Iterable[list[int]]) -> bool:
    """Tell whether a grammar can be enforced on a tokenizer, and allows each of these replies as a whole."""
    try:
        start = LLMatcher(token_table(tokenizer), lark, log_level=0, limits=_LIMITS)
    except InvalidInputError:
        return False
    matchers = ((start.deep_copy(), reply) for reply in replies)
    return not start.is_error() and all(one.consume_tokens(reply) and one.is_accepting() for one, reply in matchers)


class Grammar:
    """One reply's state in a Lark grammar. Its errors name the request's field `param`."""

    def __init__(self, lark: str, tokenizer: Any, param: str) -> None:
        self._param = param
        self._matcher = LLMatcher(token_table(tokenizer), lark, log_level=0, limits=_LIMITS)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().partition("\n")[0].rpartition("compile JSON schema: ")[2]
            message = f"{self._param}: the schema cannot be enforced ({cause:.300}). Correct or simplify it."
            raise InvalidInputError(message).about(self._param)

    def allowed(self, vocabulary: int, stop_tokens: Set[int]) -> NDArray[np.bool_]:
        known = np.frombuffer(self._matcher.compute_logit_bias(), dtype=np.uint8)[:vocabulary]
        self._check()
        # The output layer is often wider than the tokenizer, and a turn can end in more ways than llguidance knows.
        mask = np.zeros(vocabulary, dtype=np.bool_)
        mask[: len(known)] = known
        mask[[token for token in stop_tokens if token < vocabulary]] = self._matcher.is_accepting()
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()
