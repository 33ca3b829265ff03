"""The game as an environment."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Literal

from pydantic import Field, field_validator

from ....common.records import Input
from ....data.dialects.messages import Messages
from ....schema.names import Target
from ...aux_models import AuxModelClient, CallEstimate
from ..base import Episode, TaskRow
from ..common import draw_seeds, play_through
from .case import DIFFICULTIES, Case, read_case, scenario_names
from .episode import Questioning
from .investigators import ModelInvestigators, RuleInvestigators, judge_mind_reading

# For projections: a call's brief and reply, and each round of the transcript that it is shown.
CALL_TOKENS, ROUND_TOKENS = 170, 70
_POOR = ("I did not do it.", "I do not remember.", "That is none of your business.", "Somewhere around, I suppose.")
_TELLINGS = {"place": "I was in the {}.", "doing": "I was {}.", "witness": "I was with {}."}


class DeductionOptions(Input):
    difficulty: Literal["easy", "medium", "normal", "mixed"] = Field(
        default="easy", description="Of the tasks that it makes: 3, 4 or 5 rounds with 1, 2 or 3 investigators."
    )
    investigator: str | None = Field(default=None, description="The archetype that plays them. Left out: rules do.")
    judge: str | None = Field(default=None, description="The archetype that scores theory of mind. Left out: rules do.")

    @field_validator("investigator", "judge")
    @classmethod
    def _an_archetype(cls, model: str | None) -> str | None:
        return "@".join(filter(None, Target.parse(model))) if model else None


class Deduction:
    name = "deduction"
    most_at_once: int | None = None

    def __init__(self, options: DeductionOptions) -> None:
        self._options = options

    def tasks(self, count: int, seed: int) -> Sequence[TaskRow]:
        levels = list(DIFFICULTIES) if self._options.difficulty == "mixed" else [self._options.difficulty]
        dice, names = random.Random(seed), scenario_names()
        return [
            {"task": f"{dice.choice(levels)}:{dice.choice(names)}:{variant}", "seed": variant}
            for variant in draw_seeds(count, seed)
        ]

    def check(self, task: TaskRow) -> None:
        read_case(task)

    def open(self, task: TaskRow, aux_client: AuxModelClient) -> Episode:
        case, model, judge = read_case(task), self._options.investigator, self._options.judge
        investigators = ModelInvestigators(case, model, aux_client) if model else RuleInvestigators(case)
        return Questioning(case, investigators, partial(judge_mind_reading, aux_client, judge) if judge else None)

    def turns(self, task: TaskRow) -> int:
        return read_case(task).difficulty.rounds

    def demands(self, task: TaskRow) -> Sequence[CallEstimate]:
        """Of an episode that lasts every round."""
        rounds, seats, _ = read_case(task).difficulty
        demands = []
        if model := self._options.investigator:
            calls = rounds * seats
            demands.append(CallEstimate(model, calls, calls * (CALL_TOKENS + ROUND_TOKENS * (rounds + 1) / 2)))
        if judge := self._options.judge:
            demands.append(CallEstimate(judge, 1, CALL_TOKENS + ROUND_TOKENS * rounds))
        return demands

    def demonstrate(self, task: TaskRow, dice: random.Random) -> Messages:
        case = read_case(task)
        episode = Questioning(case, RuleInvestigators(case), None)
        return play_through(episode, lambda: _passable(case, episode.played, dice))


def _passable(case: Case, played: int, dice: random.Random) -> str:
    """Good and poor moves mixed, so that a warmed-up policy knows both and has something left to learn."""
    if dice.random() < 0.4:
        return dice.choice(_POOR)
    topic = case.queries[played].topic
    part = topic if topic in case.story else dice.choice(list(case.story))
    empathy = "I understand. " if dice.random() < 0.35 else ""
    invitation = " Please check." if dice.random() < 0.35 else ""
    return f"{empathy}{_TELLINGS[part].format(case.story[part])}{invitation}"
