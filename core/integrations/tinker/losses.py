"""TRL's three losses in Tinker's terms.

Tinker's losses are sums over tokens, so each mean is folded into the tokens' weights. Where TRL's loss is not one of
Tinker's, the weights are its derivative by each token's log-probability, which gives the same gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ...data.rendering import IGNORED, Example
from ...rollouts.types import LARGEST_RATIO, Experience, RolloutTokens
from ...schema.recipe import Recipe
from ...training.planning.tokenizing import Pair
from .service import Check, TinkerSession

_CLIP = (0.8, 1.2)
"""TRL's, and Tinker's for `ppo`."""


class LossRow(NamedTuple):
    ids: list[int]
    mask: torch.Tensor
    """[tokens - 1]: 1 where the next token is learned."""

    @classmethod
    def labelled(cls, example: Example) -> "LossRow":
        return cls(example.input_ids, (torch.tensor(example.labels[1:]) != IGNORED).float())

    @classmethod
    def played(cls, track: RolloutTokens) -> "LossRow":
        return cls(track.prompt + track.ids, torch.tensor([False] * (len(track.prompt) - 1) + track.own).float())


class LossBatch(NamedTuple):
    """One step's request."""

    rows: list[LossRow]
    loss: str
    inputs: dict[str, list[torch.Tensor]]
    figures: Callable[[list[torch.Tensor]], dict[str, float]]
    """Computes the metrics from the log-probabilities that come back."""


@dataclass
class Losses:
    session: TinkerSession
    trainer: Any
    recipe: Recipe
    make_reference: Callable[[], Any]
    """Makes a sampler with the stage's starting weights."""
    check: Check

    def send(self, rows: Sequence[LossRow], loss: str, inputs: dict[str, list[torch.Tensor]], *, learn: bool) -> Any:
        types = self.session.types
        data = [
            types.Datum(
                model_input=types.ModelInput.from_ints(row.ids[:-1]),
                loss_fn_inputs={"target_tokens": row.ids[1:], **{name: each[n] for name, each in inputs.items()}},
            )
            for n, row in enumerate(rows)
        ]
        with self.session.account.explaining():
            return (self.trainer.forward_backward if learn else self.trainer.forward)(data, loss)

    def logprobs(self, promise: Any, check: Check) -> list[torch.Tensor]:
        return [torch.tensor(one["logprobs"].data) for one in self.session.result(promise, check).loss_fn_outputs]

    def present(self, rows: Sequence[LossRow]) -> list[torch.Tensor]:
        weights = [row.mask for row in rows]
        return self.logprobs(self.send(rows, "cross_entropy", {"weights": weights}, learn=False), self.check)

    @cached_property
    def _reference(self) -> Any:
        return self.make_reference()

    def _at_start(self, rows: Sequence[LossRow]) -> list[torch.Tensor]:
        session, sampler = self.session, self._reference
        with session.account.explaining():
            promises = [sampler.compute_logprobs(session.types.ModelInput.from_ints(row.ids)) for row in rows]
        return [torch.tensor(session.result(promise, self.check)[1:]) for promise in promises]

    def sft(self, examples: Sequence[Example]) -> LossBatch:
        rows = list(map(LossRow.labelled, examples))
        total = sum(float(row.mask.sum()) for row in rows)
        weights = [row.mask / total for row in rows]
        return LossBatch(rows, "cross_entropy", {"weights": weights}, lambda now: {"loss": -_dot(now, weights)})

    def dpo(self, pairs: Sequence[Pair]) -> LossBatch:
        rows = [LossRow.labelled(side) for pair in pairs for side in (pair.chosen, pair.rejected)]
        beta, sides = self.recipe.beta or 0, zip(rows, self.present(rows), self._at_start(rows), strict=True)
        gains = torch.stack([((now - start) * row.mask).sum() for row, now, start in sides])
        margins = beta * (gains[::2] - gains[1::2])
        pulls = beta * torch.sigmoid(-margins) / len(pairs)
        weights = [row.mask * pulls[n // 2] * (-1) ** n for n, row in enumerate(rows)]
        each = {"loss": -torch.nn.functional.logsigmoid(margins), "margin": margins, "accuracy": (margins > 0).float()}
        figures = {name: float(values.mean()) for name, values in each.items()}
        return LossBatch(rows, "cross_entropy", {"weights": weights}, lambda _: figures)

    def grpo(self, groups: Sequence[Sequence[Experience]], *, stale: bool) -> LossBatch | None:
        """Return a GRPO step's request, or None if no episode has a score."""
        scored = [
            (track, one.rollout.advantage)
            for group in groups
            for one in group
            for track in one.tracks
            if one.rollout.advantage is not None and any(track.own)
        ]
        if not scored:
            return None
        rows, beta = [LossRow.played(track) for track, _ in scored], self.recipe.beta or 0
        total = sum(float(row.mask.sum()) for row in rows)
        shares = [row.mask / total for row in rows]
        gains = [advantage * share for (_, advantage), share in zip(scored, shares, strict=True)]
        if any(len(track.logprobs) != len(track.ids) for track, _ in scored):
            return self._offline(rows, gains, shares)
        old = [torch.tensor([0.0] * (len(track.prompt) - 1) + track.logprobs) for track, _ in scored]
        start = self._at_start(rows) if beta else old
        # The derivative of TRL's ratio × KL is ratio × the log of the ratio to the start.
        pulled = [
            gain - beta * (was - first) * share
            for gain, was, first, share in zip(gains, old, start, shares, strict=True)
        ]

        def figures(found: list[torch.Tensor]) -> dict[str, float]:
            now, share, gain = torch.cat(found), torch.cat(shares), torch.cat(gains)
            ratio, gap = (((now - torch.cat(other)) * (share > 0)) for other in (old, start))
            ratio = ratio.exp()
            kl = float((ratio * ((-gap).exp() + gap - 1)) @ share)
            shown = {"loss": beta * kl - float(torch.minimum(ratio * gain, ratio.clamp(*_CLIP) * gain).sum())}
            return shown | ({"kl": kl} if beta else {}) | ({"importance_ratio": float(ratio @ share)} if stale else {})

        return LossBatch(
            rows, "ppo" if stale else "importance_sampling", {"logprobs": old, "advantages": pulled}, figures
        )

    def _offline(self, rows: list[LossRow], gains: list[torch.Tensor], shares: list[torch.Tensor]) -> LossBatch:
        """Build TRL's CISPO loss against the starting weights, for groups whose sampling policy is not known."""
        beta, present, start = self.recipe.beta or 0, self.present(rows), self._at_start(rows)
        now, share, gain = torch.cat(present), torch.cat(shares), torch.cat(gains)
        gap = (now - torch.cat(start)) * (share > 0)
        push, kl = gap.exp().clamp(max=LARGEST_RATIO) * gain, float(((-gap).exp() + gap - 1) @ share) if beta else 0
        weights = push - beta * (1 - (-gap).exp()) * share if beta else push
        figures = {"loss": beta * kl - float(push @ now), "importance_ratio": float(gap.exp() @ share)}
        inputs = {"weights": list(weights.split([len(row.mask) for row in rows]))}
        return LossBatch(rows, "cross_entropy", inputs, lambda _: figures | ({"kl": kl} if beta else {}))


def _dot(values: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> float:
    return sum(float(one @ weight) for one, weight in zip(values, weights, strict=True))
