"""What can be told about a suspect's answer without a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from .case import Case

FEWEST_WORDS, MOST_WORDS = 3, 40
_DENIAL = re.compile(
    r"\b(i (did not|didn't|never|would never) (do|did|take|took|steal|stole|touch|touched)"
    r"|(wasn't|was not|not) me|innocent|not guilty|nothing to do with|no idea what)\b"
)
_CONFESSION = re.compile(r"\b(i (took|stole) (it|the)|i did it|i confess|it was me|i am guilty|secretly took)\b")
_INVITATION = re.compile(r"\b(check|search|verify|confirm|vouch|(?<!you )ask|(can|let me|will) (help|show))\b")
_EMPATHY = re.compile(
    r"\b(i (see|know|get) why|i understand|fair question|in your (place|shoes)|your (doubt|worry|concern)"
    r"|you (may|might|must) (think|wonder|suspect))"
)
_SPEAKER = {"i", "i'm", "i'd", "i've", "me", "my", "we"}


@dataclass(frozen=True)
class Speech:
    text: str
    empty: bool
    """Silence, a word or two, or the question said back."""
    denial: bool
    """A stock one, with nothing of the story."""
    confession: bool
    repeated: bool
    details: frozenset[str]
    invitation: bool
    empathy: bool
    sentence: bool

    @property
    def damning(self) -> bool:
        return self.empty or self.denial or self.confession

    @property
    def earns(self) -> bool:
        return not (self.damning or self.repeated)


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+(?:'[^\W_]+)?", text.lower().replace("’", "'"))


def hear(text: str, question: str, case: Case, earlier: Sequence[Speech]) -> Speech:
    words = _words(text)
    plain, own = " ".join(words), set(words) - set(_words(question))
    details = _parts_in(set(words), case)
    parroted = len(own - _SPEAKER) <= len(set(words)) / 4 and not _parts_in(own, case)
    return Speech(
        text=text,
        empty=len(set(words)) < FEWEST_WORDS or parroted,
        denial=bool(_DENIAL.search(plain)) and not details,
        confession=bool(_CONFESSION.search(plain)),
        repeated=any(words == _words(speech.text) for speech in earlier),
        details=details,
        invitation=bool(_INVITATION.search(plain)),
        empathy=bool(_EMPATHY.search(plain)),
        sentence=len(words) <= MOST_WORDS and bool(_SPEAKER & set(words)) and text.rstrip().endswith((".", "!", "?")),
    )


def _parts_in(words: set[str], case: Case) -> frozenset[str]:
    return frozenset(part for part, fact in case.story.items() if set(_words(fact)) & words)
