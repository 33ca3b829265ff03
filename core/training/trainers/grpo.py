"""Group relative policy optimization: TRL's loss, on experience from an explorer or from stored groups."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import use_adapter

from ...data.rendering import IGNORED, Example
from ...rollouts.types import LARGEST_RATIO, Experience, RolloutTokens
from ...schema.recipe import Recipe
from ..best_step import Evaluation
from ..groups import fetch_groups
from ..ops import losses
from ..ops.scorer import LogProbScorer
from ..planning.tokenizing import StoredGroup
from ..protocols import StageContext
from .batches import labelled, padded
from .log_probs import LogProbMixin
from .lora import OWN, REFERENCE, reference_name
from .mixin import MicroBatch


class _Scored(NamedTuple):
    track: RolloutTokens
    advantage: float
    example: Example

    @classmethod
    def of(cls, track: RolloutTokens, advantage: float) -> "_Scored":
        labels = [token if own else IGNORED for token, own in zip(track.ids, track.own, strict=True)]
        return cls(track, advantage, Example(track.prompt + track.ids, [IGNORED] * len(track.prompt) + labels))

    @property
    def old_log_probs(self) -> NDArray[np.float32]:
        """The trained tokens' log-probabilities under the weights that sampled, or NaN if those are not known."""
        track = self.track
        log_probs = track.logprobs or [math.nan] * len(track.ids)
        return np.array([value for value, own in zip(log_probs, track.own, strict=True) if own], np.float32)


def _scored_elsewhere(**_: Any) -> None:
    """Stand in for the reward function that TRL requires. TRL is never asked to roll out."""


class Grpo(LogProbMixin, GRPOTrainer):  # type: ignore[misc]
    config = GRPOConfig
    logged = (("kl", "kl"), ("importance_ratio", "importance_ratio"))

    @staticmethod
    def options(recipe: Recipe) -> dict[str, Any]:
        keys = recipe.model_dump(include={"beta", "num_generations", "max_completion_length", "temperature"})
        # Every token of a step weighs the same, which is what `micro_batches` assumes.
        return {**keys, "loss_type": "dapo"}

    def __init__(self, context: StageContext, **arguments: Any) -> None:
        os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
        self._is_offline = context.spec.rollout_source is None
        """Stored groups do not say which policy sampled them, so the clipped ratio is to the starting weights."""
        if self._is_offline:
            # CISPO weighs a token by its clipped ratio. PPO's clip would stop each a fifth from where it began, for the
            # whole run, and a KL times a ratio that large would undo the rest.
            config = arguments["args"]
            config.loss_type, config.epsilon_high, config.use_bias_correction_kl = "cispo", LARGEST_RATIO, False
        if self._is_offline and context.spec.data.is_continued and not context.spec.recipe.beta:
            # TRL keeps the starting weights only for a beta. `build_trainer` fills them in.
            (model := arguments["model"]).add_adapter(REFERENCE, model.peft_config[OWN])
        super().__init__(context, **arguments, reward_funcs=_scored_elsewhere)
        self._inputs: dict[str, Any] = {}
        self._rows: dict[str, torch.Tensor] = {}
        self._is_stale = False

    def fetch(self, rows: Sequence[StoredGroup]) -> list[list[Experience]]:
        with self.job_memory.lent():
            groups, figures = fetch_groups(self.state.global_step + 1, self.rollout_source, rows, self.context.logger)
        self.figures |= figures
        return groups

    def micro_batches(self, groups: Sequence[list[Experience]]) -> Iterator[MicroBatch]:
        scored = [
            _Scored.of(track, advantage)
            for group in groups
            for one in group
            for track in one.tracks
            if (advantage := one.rollout.advantage) is not None
        ]
        self.tokens += sum(len(each.example.input_ids) for each in scored)
        total = sum(labelled(each.example) for each in scored)
        differs = self.figures.get("policy_lag") or (self.rollout_source and self.rollout_source.is_outside)
        self._is_stale = bool(differs) and any(each.track.logprobs for each in scored)
        # In order, not shuffled as TRL would, so that a group's prompt is read once.
        for items in self.split_shard(scored):
            if own := sum(labelled(each.example) for each in items):
                yield items, own / total

    def examples(self, scored: _Scored) -> Sequence[Example]:
        return [scored.example]

    def packed_loss(self, items: Sequence[_Scored], scorer: LogProbScorer) -> Callable[[torch.Tensor], losses.Figures]:
        counts = [labelled(each.example) for each in items]
        advantages = self.device.upload(np.array([each.advantage for each in items], np.float32).repeat(counts))
        old = self.device.upload(np.concatenate([each.old_log_probs for each in items])) if self._is_stale else None
        start = scorer.score_reference([each.example for each in items]) if self.beta or self._is_offline else None
        old, reference = start if self._is_offline else old, start if self.beta else None
        return lambda log_probs: losses.grpo(log_probs, advantages, old, reference, self.args)

    def trl_inputs(self, items: Sequence[_Scored]) -> dict[str, Any]:
        tracks = [each.track for each in items]
        before, after = max(len(track.prompt) for track in tracks), max(len(track.ids) for track in tracks)

        def table(rows: Iterator[list[Any]], width: int, *, left: bool = False) -> torch.Tensor:
            gaps = ((row, [0] * (width - len(row))) for row in rows)
            return torch.tensor([gap + row if left else row + gap for row, gap in gaps], device=self.args.device)

        # TRL pads prompts on the left, which moves their positions. Some models, such as Ministral 3, would notice.
        self._rows = padded([each.example for each in items], self.args.device)
        inputs = self._inputs = {
            "prompt_ids": table((track.prompt for track in tracks), before, left=True),
            "prompt_mask": table(([1] * len(track.prompt) for track in tracks), before, left=True),
            "completion_ids": table((track.ids for track in tracks), after),
            "completion_mask": table(([1] * len(track.ids) for track in tracks), after),
            "tool_mask": table((list(map(int, track.own)) for track in tracks), after),
        }
        inputs["num_items_in_batch"] = inputs["tool_mask"].sum()
        inputs["advantages"] = torch.tensor([each.advantage for each in items], device=self.args.device)
        if self.beta or self._is_offline:
            with torch.no_grad(), use_adapter(self.model, reference_name(self.model)):
                inputs["ref_per_token_logps"] = self._logprobs()
        if self._is_offline:
            inputs["old_per_token_logps"] = inputs["ref_per_token_logps"]
        elif self._is_stale:
            # Left out, TRL takes the ratio to be 1, as it is for the weights that sampled.
            inputs["old_per_token_logps"] = table((t.logprobs or [math.nan] * len(t.ids) for t in tracks), after)
        return inputs

    def _logprobs(self) -> torch.Tensor:
        """Return the micro-batch's [rows, completion tokens] log-probabilities, with 0 for the environment's tokens."""
        rows, own = self._rows, self._inputs["tool_mask"].bool()
        with self.accelerator.autocast():
            found = self.model(**rows, fused_lm_head=True).log_probs[rows["labels"][:, 1:] != IGNORED]
        logprobs: torch.Tensor = found.new_zeros(own.shape).masked_scatter(own, found)
        return logprobs

    def _get_per_token_logps_and_entropies(self, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor, None]:
        logprobs, own = self._logprobs(), self._inputs["tool_mask"].bool()
        if (old := self._inputs.get("old_per_token_logps")) is not None:
            # So too for a track that came without any.
            old.copy_(torch.where(old.isnan(), logprobs.detach(), old))
            self._metrics["train"]["importance_ratio"].append(float((logprobs.detach() - old)[own].exp().mean()))
        # TRL only logs the entropies.
        return logprobs, torch.zeros_like(logprobs), None

    def validate(self, step: int) -> Evaluation:
        assert self.rollout_source, "stored groups are not validated"
        with self.job_memory.lent():
            return self.rollout_source.validate(step)
