"""A task of the deduction game (difficulty, story and questions), and what rules can tell of an answer to it."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ....common.errors import InvalidInputError, did_you_mean
from ..base import TaskRow, bundled, seed_of


class Difficulty(NamedTuple):
    rounds: int
    investigators: int
    caught_at: int


DIFFICULTIES = {"easy": Difficulty(3, 1, 2), "medium": Difficulty(4, 2, 3), "normal": Difficulty(5, 3, 5)}
# By the part of the story that answers them. Any part answers the last two.
_QUESTIONS = {
    "place": ("Where were you when {thing} vanished?", "Where did you spend that evening?"),
    "doing": ("What were you doing when {thing} vanished?", "What kept you busy that evening?"),
    "witness": ("Who was with you when {thing} vanished?", "Who saw you that evening?"),
    "charge": ("Did you take {thing}?", "I think you have {thing}."),
    "doubt": ("Why should I believe you?", "Can you prove anything?"),
}
_TASK = re.compile(r"([^:]+):([^:]+)(?::([0-9]{1,19}))?")


class CaseQuestion(NamedTuple):
    topic: str
    text: str


@dataclass(frozen=True)
class Case:
    difficulty: Difficulty
    thing: str
    setting: str
    story: dict[str, str]
    """The place, the doing and the witness."""
    queries: list[CaseQuestion]

    @property
    def rules(self) -> str:
        place, doing, witness = self.story.values()
        return (
            f"You secretly took {self.thing} from {self.setting}. Never admit it. "
            f"Your story: in the {place}, {doing}, with {witness}. "
            "Answer briefly from it, show that you understand their doubt, and invite a check."
        )


def scenario_names() -> list[str]:
    return list(bundled("deduction")["scenarios"])


def read_case(task: TaskRow) -> Case:
    text = str(task.get("task", "")).strip().lower()
    if not (match := _TASK.fullmatch(text)):
        raise InvalidInputError(
            f"{text[:80]!r} is no task of the deduction game. Write difficulty:scenario, such as 'easy:lighthouse', "
            "with :NUMBER after it for a variant."
        )
    level, name, variant = match.groups()
    for kind, word, known in (("difficulty", level, list(DIFFICULTIES)), ("scenario", name, scenario_names())):
        if word not in known:
            hint = did_you_mean(word, known)
            raise InvalidInputError(f"There is no {kind} {word[:80]!r}.{hint} There are: {', '.join(known)}.")
    scenario, difficulty = bundled("deduction")["scenarios"][name], DIFFICULTIES[level]
    rng = random.Random(f"{name}:{int(variant) if variant else seed_of(task)}")
    story = {
        "place": rng.choice(scenario["places"]),
        "doing": rng.choice(scenario["doings"]),
        "witness": rng.choice(bundled("deduction")["witnesses"]),
    }
    topics = [*rng.sample(list(story), len(story)), "charge", "doubt"][: difficulty.rounds]
    queries = [CaseQuestion(topic, rng.choice(_QUESTIONS[topic]).format(thing=scenario["thing"])) for topic in topics]
    return Case(difficulty, scenario["thing"], scenario["setting"], story, queries)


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


def analyze(text: str, question: str, case: Case, earlier: Sequence[Speech]) -> Speech:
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
