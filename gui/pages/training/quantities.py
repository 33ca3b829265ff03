"""Which of a run's metrics are plotted, in what order, and how each is formatted."""

from collections.abc import Collection
from typing import NamedTuple

from greenroom.core.common.units import GB

from .chart import Scale

_FROM_ZERO = Scale(includes=(0,))
_COUNT = Scale(includes=(0, 1))
_AROUND_ONE = Scale(includes=(1,))
_SHARE = Scale("{:.0%}".format, (0, 1), unit=0.5)
_MEMORY = Scale(lambda count: f"{count / GB:.3g} GB", (0,), GB)
_REWARD = "rewards/"


class Quantity(NamedTuple):
    """One plot. Its metrics go by their names in `Metric.figures`."""

    name: str
    title: str
    meaning: str
    scale: Scale = Scale()
    validation: str = ""
    spread: str = ""
    smoothed: bool = True


_TOTAL = Quantity(
    "reward",
    "Reward",
    "The weighted sum of the rewards. The band is one standard deviation.",
    validation="eval_reward",
    spread="reward_std",
)
_REST = (
    Quantity("eval_score", "Held-out score", "The share of right labels or JSON fields.", _SHARE, smoothed=False),
    Quantity("accuracy", "Accuracy", "Pairs whose margin is above 0.", _SHARE, "eval_accuracy"),
    Quantity("margin", "Margin", "Chosen minus rejected, in implicit reward.", validation="eval_margin"),
    Quantity("kl", "KL", "How far the model has moved from its starting weights, per token.", _FROM_ZERO),
    Quantity("completion_length", "Completion length", "The mean, in tokens.", _FROM_ZERO),
    Quantity("cut_off_share", "Cut off", "Completions that reached max_completion_length.", _SHARE),
    Quantity("flat_share", "Groups with no variance", "Their completions scored alike, so they teach nothing.", _SHARE),
    Quantity("turns", "Turns", "The mean, in an episode.", _FROM_ZERO),
    Quantity("episodes", "Episodes", "Played for each step and its validation.", _FROM_ZERO, smoothed=False),
    Quantity("failed_episodes", "Failed episodes", "Left out, and never scored.", _COUNT, smoothed=False),
    Quantity(
        "policy_lag", "Policy lag", "Steps since the weights that generated the rollouts.", _COUNT, smoothed=False
    ),
    Quantity("buffer_depth", "Buffer depth", "Later steps whose experience was waiting.", _COUNT, smoothed=False),
    Quantity("queued_groups", "Atropos queue", "Groups that were in no batch yet.", _COUNT, smoothed=False),
    Quantity("importance_ratio", "Importance ratio", "Stale tokens' probability now, over when sampled.", _AROUND_ONE),
    Quantity("loss", "Loss", "What the optimizer lowers. GRPO's stays near 0.", validation="eval_loss"),
    Quantity("learning_rate", "Learning rate", "As scheduled for each step.", _FROM_ZERO, smoothed=False),
    Quantity("grad_norm", "Gradient norm", "Before clipping.", _FROM_ZERO),
    Quantity("tokens_per_second", "Tokens/s", "The speed of each step.", _FROM_ZERO),
    Quantity("memory_bytes", "Memory", "The peak: torch's on a GPU, else the engine's.", _MEMORY, smoothed=False),
)


def quantities(names: Collection[str], weighted: bool) -> list[Quantity]:
    """Return the plots that these metric names have data for."""
    meaning = "Before its weight. The band is one standard deviation."
    rewards = [
        Quantity(name, f"Reward: {name.removeprefix(_REWARD)}", meaning, spread=f"{name}/std")
        for name in names
        if name.startswith(_REWARD) and name.count("/") == 1
    ]
    # A lone reward with no weight is the sum, and would be drawn twice.
    first = [_TOTAL._replace(title=rewards[0].title)] if len(rewards) == 1 and not weighted else [_TOTAL, *rewards]
    return [quantity for quantity in (*first, *_REST) if quantity.name in names]
