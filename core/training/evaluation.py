"""How a set of weights did on the held-out rows, and whether one evaluation is better than another."""

import math
from dataclasses import dataclass, field

SIGNIFICANT = 1.645
"""Standard errors, for 95% one-sided. Three rows gained with none lost reach it."""
_LOSS_SHARE, _LEAST_LOSS = 0.02, 0.005
"""Losses this close are taken to be the same."""
_SCORES = ("eval_score", "eval_reward")


@dataclass(frozen=True)
class Evaluation:
    figures: dict[str, float] = field(default_factory=dict)
    """By their names in `Metric`."""
    scores: list[float | None] = field(default_factory=list)
    """Each row's score or reward, where the task has one. Higher is better."""

    @property
    def score(self) -> float | None:
        return next((self.figures[name] for name in _SCORES if name in self.figures), None)

    @property
    def loss(self) -> float | None:
        return self.figures.get("eval_loss")

    @property
    def rank(self) -> tuple[float, float]:
        """Order evaluations by their score, and then by their loss."""
        return -math.inf if self.score is None else self.score, -(self.loss or 0)

    def is_shown_better(self, other: "Evaluation") -> bool:
        """Compare by the task's score, beyond noise; or by the loss, where the other has scored nothing.

        A classifier's loss often rises while its accuracy does, as it grows sure of its few mistakes.
        """
        gains = [a - b for a, b in zip(self.scores, other.scores, strict=False) if a is not None and b is not None]
        if sum(gains) > SIGNIFICANT * math.hypot(*gains):
            return True
        if any(other.scores) or self.loss is None or other.loss is None:
            return False
        # DPO's share of pairs in the right order.
        orders_fewer = self.figures.get("eval_accuracy", 0) < other.figures.get("eval_accuracy", 0)
        return other.loss - self.loss > max(_LOSS_SHARE * self.loss, _LEAST_LOSS) and not orders_fewer

    def describe(self) -> str:
        shown = {"loss": self.loss, "reward": self.figures.get("eval_reward")}
        parts = [f"{name} {value:.4f}" for name, value in shown.items() if value is not None]
        shares = {"accuracy": self.figures.get("eval_accuracy"), "score": self.figures.get("eval_score")}
        return ", ".join([*parts, *(f"{name} {value:.1%}" for name, value in shares.items() if value is not None)])
