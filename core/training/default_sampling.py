"""How a trained version samples when a request does not say."""

from collections.abc import Sequence

from ..data.lengths import measure
from ..data.rendering import Example
from ..schema.archetypes import DefaultSampling
from .planning.preparation import ReadyStage
from .planning.tokenizing import Item, Pair

_ONE_ANSWER_REWARDS = {"exact", "last_number", "contains", "regex", "json_schema"}


def default_sampling(stages: Sequence[ReadyStage], inherited: DefaultSampling) -> DefaultSampling:
    """Make it greedy if the task has one right answer, and leave room for the longest reply that it was taught."""
    is_greedy = any(
        stage.stage_plan.answers != "open" or _ONE_ANSWER_REWARDS.intersection(stage.stage_plan.recipe.rewards)
        for stage in stages
    )
    lengths = [_reply_length(item) for stage in stages if stage.stage_plan.has_replies for item in stage.training]
    lengths += [stage.stage_plan.recipe.max_completion_length for stage in stages if stage.stage_plan.recipe.plays]
    return DefaultSampling(
        temperature=0 if is_greedy else inherited.temperature,
        longest_reply=max([inherited.longest_reply, *lengths]),
    )


def _reply_length(item: Item) -> int:
    """Count from the first trained token, which for several turns is more than any one reply."""
    example = item.chosen if isinstance(item, Pair) else item
    if not isinstance(example, Example):
        return 0
    length, first_label = measure(example)
    return length - first_label
