"""A task of the game: its difficulty, what was taken, the suspect's story and the questions."""

import random
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from ....common.errors import InvalidInputError, did_you_mean
from ..base import TaskRow
from ..common import bundled, seed_of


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


def _data() -> dict[str, Any]:
    return bundled("deduction")


def scenario_names() -> list[str]:
    return list(_data()["scenarios"])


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
    scenario, difficulty = _data()["scenarios"][name], DIFFICULTIES[level]
    dice = random.Random(f"{name}:{int(variant) if variant else seed_of(task)}")
    story = {
        "place": dice.choice(scenario["places"]),
        "doing": dice.choice(scenario["doings"]),
        "witness": dice.choice(_data()["witnesses"]),
    }
    topics = [*dice.sample(list(story), len(story)), "charge", "doubt"][: difficulty.rounds]
    queries = [CaseQuestion(topic, dice.choice(_QUESTIONS[topic]).format(thing=scenario["thing"])) for topic in topics]
    return Case(difficulty, scenario["thing"], scenario["setting"], story, queries)
