"""Fetches a GRPO step's groups, logs their rollouts, and computes their metrics."""

from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

from ..schema.training import Rollout, Spread
from .metrics import MetricsLogger
from .planning.tokenizing import StoredGroup
from .protocols import Groups, RolloutSource


def _known(scores: Sequence[float | None]) -> list[float]:
    return [score for score in scores if score is not None]


def group_metrics(groups: list[list[Rollout]]) -> dict[str, Any]:
    rollouts = [rollout for group in groups for rollout in group if not rollout.error]
    if not rollouts:
        return {}
    totals = _known([rollout.reward for rollout in rollouts])
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.rewards)
    each = {name: _known([rollout.rewards.get(name) for rollout in rollouts]) for name in names}
    turns = [sum(turn["role"] == "assistant" for turn in rollout.transcript) for rollout in rollouts]
    return {
        "reward": fmean(totals) if totals else None,
        "reward_std": pstdev(totals) if totals else None,
        "rewards": {name: Spread(mean=fmean(scores), std=pstdev(scores)) for name, scores in each.items() if scores},
        "completion_length": fmean(rollout.tokens for rollout in rollouts),
        "cut_off_share": fmean(rollout.cut_off for rollout in rollouts),
        "flat_share": fmean(len(set(_known([one.reward for one in group]))) < 2 for group in groups),
        "turns": fmean(turns) or None,
    }


def fetch_groups(
    step: int, rollout_source: RolloutSource | None, stored: Sequence[StoredGroup], logger: MetricsLogger
) -> tuple[Groups, dict[str, Any]]:
    """Fetch and log a step's groups, and return their metrics too. With a source, hold `TORCH_STATE_LOCK`."""
    if rollout_source:
        groups, figures = rollout_source.take(step)
        failed = [bool(one.rollout.error) for group in groups for one in group]
        figures |= {"episodes": len(failed), "failed_episodes": sum(failed)}
    else:
        groups, figures = [row.at(logger.in_run(step), number) for number, row in enumerate(stored)], {}
    rollouts = [[one.rollout for one in group] for group in groups]
    logger.rollouts([rollout for group in rollouts for rollout in group])
    return groups, figures | group_metrics(rollouts)
