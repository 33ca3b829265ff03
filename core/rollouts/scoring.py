"""From groups that were played to experience: the environment's rewards, the recipe's, and shaping."""

import copy
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ..schema.exploration import Shaping
from ..schema.judging import JUDGE
from ..schema.training import Rollout, RolloutKind
from .episode import EpisodeResult
from .judge import Judge, JudgeScore
from .rewards.recipe_rewards import Rewards
from .types import Experience, advantages, shaped

CHARACTERS_KEPT = 2000
_GROUPS_JUDGED_AT_ONCE = 8


@dataclass(frozen=True)
class Scorer:
    rewards: Rewards
    judge: Judge | None
    shaping: Sequence[Shaping]
    extras: Mapping[str, Any]
    """For plug-ins, beside each row's own columns."""

    def score(self, groups: Sequence[Sequence[EpisodeResult]], kind: RolloutKind, step: int) -> list[list[Experience]]:
        """A failed episode is shown to no reward."""
        sound = [[played for played in group if not played.error] for group in groups]
        everyone = [played for group in sound for played in group]
        scores = self.rewards.score(self._arguments(everyone)) if everyone else {}
        verdicts = self._verdicts(sound) if self.judge and kind == "rollout" else [None] * len(everyone)
        if self.judge:
            scores[JUDGE] = [verdict and verdict.score for verdict in verdicts]
        totals = self.rewards.totals(scores) if self.rewards.names and everyone else [None] * len(everyone)
        marks = {}
        for place, (played, total, verdict) in enumerate(zip(everyone, totals, verdicts, strict=True)):
            rewards = {**played.rewards, **{name: each[place] for name, each in scores.items()}}
            if played.is_episode:
                total = (total or 0) + sum(played.rewards.values())
            if verdict and verdict.score is None:
                total = None
            if total is not None:
                stats = {"tokens": sum(played.track.own), "turns": len(played.turns), **rewards, **played.stats}
                total = shaped(total, stats, self.shaping)
            marks[id(played)] = {"reward": total, "rewards": rewards, "explanation": verdict and verdict.explanation}
        found = []
        for number, group in enumerate(groups):
            rollouts = [record(played, kind, step, number, **marks.get(id(played), {})) for played in group]
            if kind == "rollout":
                for rollout, advantage in zip(rollouts, advantages([one.reward for one in rollouts]), strict=True):
                    rollout.advantage = advantage
            found.append([Experience(rollout=r, tracks=[p.track]) for r, p in zip(rollouts, group, strict=True)])
        return found

    def _verdicts(self, groups: Sequence[Sequence[EpisodeResult]]) -> list[JudgeScore | None]:
        assert self.judge, "the caller has looked"
        conversations = [[[*played.opening, *played.rest] for played in group] for group in groups if group]
        with ThreadPoolExecutor(_GROUPS_JUDGED_AT_ONCE, "judge") as threads:
            return [verdict for verdicts in threads.map(self.judge.score, conversations) for verdict in verdicts]

    def _arguments(self, everyone: Sequence[EpisodeResult]) -> Mapping[str, Any]:
        """As TRL gives them to a reward function; a copy, since a plug-in may change what it is given."""
        prompts = [played.prompt for played in everyone]
        names = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
        columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
        given = {
            "prompts": [played.opening for played in everyone],
            "completions": [played.rest for played in everyone],
            "completion_ids": [[token for turn in played.turns for token in turn.ids] for played in everyone],
            "response": [prompt.reference for prompt in prompts],
        }
        return copy.deepcopy({**columns, **given, **self.extras})


def record(played: EpisodeResult, kind: RolloutKind, step: int, group: int, **marks: Any) -> Rollout:
    prompt, transcript = played.prompt, []
    if played.is_episode:
        closing = [{"role": "user", "content": played.closing}] if played.closing else []
        transcript = [*played.opening, *played.rest, *closing]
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
