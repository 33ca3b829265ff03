"""Scores completions with reward functions, and turns GRPO's groups into experience."""

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..data.dialects.messages import Messages
from ..schema.exploration import Shaping
from ..schema.judging import JUDGE
from ..schema.training import Rollout, RolloutKind
from .episode import EpisodeResult
from .judge import Judge, JudgeScore
from .rewards.recipe_rewards import Rewards
from .types import Experience, advantages, shaped

CHARACTERS_KEPT = 2000
_GROUPS_JUDGED_AT_ONCE = 8


class RewardInput(NamedTuple):
    """One completion, as reward functions see it."""

    prompt: Messages
    completion: Messages
    completion_ids: Sequence[int | None]
    response: str | None
    columns: Mapping[str, Any]


def score_completions(
    rewards: Rewards, inputs: Sequence[RewardInput], extras: Mapping[str, Any]
) -> list[dict[str, float | None]]:
    """Call the reward functions with TRL's arguments, and return each completion's scores by name.

    GRPO, trace sets and benchmarks all score through this, so a reward written for one serves the others.
    """
    names = dict.fromkeys(name for one in inputs for name in one.columns)
    arguments = {name: [one.columns.get(name) for one in inputs] for name in names} | {
        "prompts": [one.prompt for one in inputs],
        "completions": [one.completion for one in inputs],
        "completion_ids": [one.completion_ids for one in inputs],
        "response": [one.response for one in inputs],
    }
    # A copy, since a plug-in may change what it is given.
    scores = rewards.score(copy.deepcopy({**arguments, **extras})) if inputs else {}
    return [{name: each[place] for name, each in scores.items()} for place in range(len(inputs))]


@dataclass(frozen=True)
class Scorer:
    """Turns GRPO's groups into experience: the environment's rewards, the recipe's, the judge's, and shaping."""

    rewards: Rewards
    judge: Judge | None
    shaping: Sequence[Shaping]
    extras: Mapping[str, Any]
    """Further arguments for reward plug-ins, beside each row's own columns."""

    def score(self, groups: Sequence[Sequence[EpisodeResult]], kind: RolloutKind, step: int) -> list[list[Experience]]:
        """Score each group and, for training, compute its advantages. A failed episode is shown to no reward."""
        finished = [[played for played in group if not played.error] for group in groups]
        everyone = [played for group in finished for played in group]
        scores = score_completions(self.rewards, list(map(_reward_input, everyone)), self.extras)
        verdicts = _verdicts(self.judge, finished) if self.judge and kind == "rollout" else [None] * len(everyone)
        marks = dict(zip(map(id, everyone), map(self._marks, everyone, scores, verdicts), strict=True))
        found = []
        for number, group in enumerate(groups):
            rollouts = [record(played, kind, step, number, **marks.get(id(played), {})) for played in group]
            if kind == "rollout":
                for rollout, advantage in zip(rollouts, advantages([one.reward for one in rollouts]), strict=True):
                    rollout.advantage = advantage
            found.append([Experience(rollout=r, tracks=[p.track]) for r, p in zip(rollouts, group, strict=True)])
        return found

    def _marks(
        self, played: EpisodeResult, scores: dict[str, float | None], verdict: JudgeScore | None
    ) -> dict[str, Any]:
        if self.judge:
            scores[JUDGE] = verdict.score if verdict else None
        total, rewards = self.rewards.total(scores), {**played.rewards, **scores}
        if played.is_episode:
            total = (total or 0) + sum(played.rewards.values())
        if verdict and verdict.score is None:
            total = None
        if total is not None:
            stats = {"tokens": sum(played.track.own), "turns": len(played.turns), **rewards, **played.stats}
            total = shaped(total, stats, self.shaping)
        return {"reward": total, "rewards": rewards, "explanation": verdict and verdict.explanation}


def unscored(groups: Sequence[Sequence[EpisodeResult]], kind: RolloutKind, step: int) -> list[list[Experience]]:
    """Turn groups into experience with no reward, for distillation."""
    return [
        [Experience(rollout=record(played, kind, step, number), tracks=[played.track]) for played in group]
        for number, group in enumerate(groups)
    ]


def _verdicts(judge: Judge, groups: Sequence[Sequence[EpisodeResult]]) -> list[JudgeScore | None]:
    conversations = [[[*played.prefix, *played.rest] for played in group] for group in groups if group]
    with ThreadPoolExecutor(_GROUPS_JUDGED_AT_ONCE, "judge") as threads:
        return [verdict for verdicts in threads.map(judge.score, conversations) for verdict in verdicts]


def _reward_input(played: EpisodeResult) -> RewardInput:
    ids = [token for turn in played.turns for token in turn.ids]
    return RewardInput(played.prefix, played.rest, ids, played.prompt.reference, played.prompt.columns)


def record(played: EpisodeResult, kind: RolloutKind, step: int, group: int, **marks: Any) -> Rollout:
    prompt, transcript = played.prompt, []
    if played.is_episode:
        closing = [{"role": "user", "content": played.closing}] if played.closing else []
        transcript = [*played.prefix, *played.rest, *closing]
    return Rollout(
        kind=kind,
        step=step,
        group=group,
        prompt=prompt.messages[-1]["content"][-CHARACTERS_KEPT:],
        completion="\n".join(turn.shown for turn in played.turns),
        reference=prompt.reference and prompt.reference[:CHARACTERS_KEPT],
        tokens=sum(played.track.own),
        cut_off=any(turn.cut_off for turn in played.turns),
        transcript=transcript,
        stats=played.stats,
        error=played.error,
        **marks,
    )
