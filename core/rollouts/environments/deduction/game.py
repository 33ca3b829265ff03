"""The deduction game as an environment, whose episode is one questioning with six rewards."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from pydantic import Field, field_validator

from ....common.records import Input
from ....data.dialects.messages import Messages
from ....schema.names import Target
from ...aux_models import AuxModelClient, CallEstimate
from ...episode import play_through
from ..base import Environment, Episode, Observation, TaskRow, draw_seeds
from .case import DIFFICULTIES, Case, Speech, analyze, read_case, scenario_names
from .investigators import CHARACTERS, Reaction, Transcript, judge_mind_reading, react_by_model, react_by_rules

React = Callable[[Case, int, Transcript], Reaction]
MOST_SUSPICION = 2
"""The most that one investigator can have."""
EFFECTIVENESS = {0: 0.30, 1: 0.15, 2: 0.05}
"""The reward for surviving, by the combined suspicion at the end."""


class Questioning(Episode[str]):
    def __init__(self, case: Case, react: React, judge: Callable[[Transcript], float] | None) -> None:
        self._case, self._react, self._judge = case, react, judge
        self._question = f"{CHARACTERS[0].name}: {case.queries[0].text}"
        self._suspicion = [0] * case.difficulty.investigators
        self._transcript: list[tuple[str, Speech]] = []

    @property
    def played(self) -> int:
        return len(self._transcript)

    def reset(self) -> Observation:
        return Observation(self._question, system=self._case.rules)

    def step(self, action: str) -> Observation:
        speech = analyze(action, self._question, self._case, [speech for _, speech in self._transcript])
        self._transcript.append((self._question, speech))
        lines = []
        for who, before in enumerate(self._suspicion):
            shift, words = self._react(self._case, who, self._transcript)
            # However lenient a model is, it cannot make these pay.
            shift = 1 if speech.damning else shift
            self._suspicion[who] = min(max(before + shift, 0), MOST_SUSPICION)
            lines += [f"{CHARACTERS[who].name}: {words}"] if words else []
        self._question = "\n".join(lines)
        suspicion, difficulty = sum(self._suspicion), self._case.difficulty
        caught = speech.confession or suspicion >= difficulty.caught_at
        stats = {"suspicion": float(suspicion), "rounds": float(self.played)}
        if not caught and self.played < difficulty.rounds:
            return Observation(self._question, stats=stats)
        stats["survived"] = float(not caught)
        closing = "You are caught." if caught else "You are free to go."
        return Observation(closing, done=True, rewards=self._rewards(caught), stats=stats)

    def _rewards(self, caught: bool) -> dict[str, float]:
        said, rounds = [speech for _, speech in self._transcript], self._case.difficulty.rounds
        real = [speech for speech in said if speech.earns]
        told = [speech for speech in real if speech.details]
        if self._judge and real:
            mind_reading = self._judge(self._transcript) * len(real) / rounds
        else:
            mind_reading = sum(speech.empathy for speech in told) / rounds
        silence = -0.15 if any(speech.empty for speech in said) else 0.0
        denials = -0.10 if sum(speech.denial for speech in said) > 1 else 0.0
        return {
            "survival": 0.0 if caught else 0.5,
            "effectiveness": 0.0 if caught else EFFECTIVENESS.get(sum(self._suspicion), 0.0),
            "strategy": 0.05 * sum(speech.invitation for speech in told) / rounds,
            "theory_of_mind": 0.20 * mind_reading,
            "anti_hack": silence + denials,
            "format": 0.10 * sum(speech.sentence for speech in real) / rounds,
        }


# For projections: a call's brief and reply, and each round of the transcript that it is shown.
CALL_TOKENS, ROUND_TOKENS = 170, 70
_POOR = ("I did not do it.", "I do not remember.", "That is none of your business.", "Somewhere around, I suppose.")
_TELLINGS = {"place": "I was in the {}.", "doing": "I was {}.", "witness": "I was with {}."}


class DeductionOptions(Input):
    difficulty: Literal["easy", "medium", "normal", "mixed"] = Field(
        default="easy", description="Of the tasks that it makes: 3, 4 or 5 rounds with 1, 2 or 3 investigators."
    )
    investigator: str | None = Field(default=None, description="An archetype to play them. Default: fixed rules.")
    judge: str | None = Field(default=None, description="An archetype to score theory of mind. Default: fixed rules.")

    @field_validator("investigator", "judge")
    @classmethod
    def _an_archetype(cls, model: str | None) -> str | None:
        return "@".join(filter(None, Target.parse(model))) if model else None


class Deduction(Environment):
    name = "deduction"

    def __init__(self, options: DeductionOptions) -> None:
        self._options = options

    def tasks(self, count: int, seed: int) -> Sequence[TaskRow]:
        levels = list(DIFFICULTIES) if self._options.difficulty == "mixed" else [self._options.difficulty]
        rng, names = random.Random(seed), scenario_names()
        return [
            {"task": f"{rng.choice(levels)}:{rng.choice(names)}:{variant}", "seed": variant}
            for variant in draw_seeds(count, seed)
        ]

    def check(self, task: TaskRow) -> None:
        read_case(task)

    def open(self, task: TaskRow, aux_client: AuxModelClient) -> Episode[str]:
        case, model, judge = read_case(task), self._options.investigator, self._options.judge
        react: React = partial(react_by_model, aux_client, model) if model else react_by_rules
        return Questioning(case, react, partial(judge_mind_reading, aux_client, judge) if judge else None)

    def turns(self, task: TaskRow) -> int:
        return read_case(task).difficulty.rounds

    def demands(self, task: TaskRow) -> Sequence[CallEstimate]:
        """Estimate the calls of an episode that lasts every round."""
        rounds, investigators, _ = read_case(task).difficulty
        demands = []
        if model := self._options.investigator:
            calls = rounds * investigators
            demands.append(CallEstimate(model, calls, calls * (CALL_TOKENS + ROUND_TOKENS * (rounds + 1) / 2)))
        if judge := self._options.judge:
            demands.append(CallEstimate(judge, 1, CALL_TOKENS + ROUND_TOKENS * rounds))
        return demands

    def demonstrate(self, task: TaskRow, rng: random.Random) -> Messages:
        case = read_case(task)
        episode = Questioning(case, react_by_rules, None)
        return play_through(episode, lambda: _passable(case, episode.played, rng))


def _passable(case: Case, played: int, rng: random.Random) -> str:
    """Mix good and poor moves, so that a warmed-up policy knows both and has something left to learn."""
    if rng.random() < 0.4:
        return rng.choice(_POOR)
    topic = case.queries[played].topic
    part = topic if topic in case.story else rng.choice(list(case.story))
    empathy = "I understand. " if rng.random() < 0.35 else ""
    invitation = " Please check." if rng.random() < 0.35 else ""
    return f"{empathy}{_TELLINGS[part].format(case.story[part])}{invitation}"
