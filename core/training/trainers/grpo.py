"""Group relative policy optimization, with rollouts from the batcher that serves chat."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, pstdev
from typing import Any

import torch
from trl import GRPOConfig, GRPOTrainer

from ...rollouts.rewards import Scores
from ...schema.recipe import Recipe
from ...schema.training import Rollout, RolloutKind, Spread
from ..items import Prompt
from ..speaker import Completion
from .course import Course, Supervision
from .steered import Part, Steered, in_pieces


def _known(scores: Sequence[float | None]) -> list[float]:
    return [score for score in scores if score is not None]


class Grpo(Steered, GRPOTrainer):  # type: ignore[misc]
    config = GRPOConfig
    logged = (("kl", "kl"),)

    @staticmethod
    def options(recipe: Recipe) -> dict[str, Any]:
        keys = recipe.model_dump(include={"beta", "num_generations", "max_completion_length", "temperature"})
        # Every token of a step weighs the same, which is what `parts` assumes.
        return {**keys, "loss_type": "dapo"}

    def __init__(self, course: Course, supervision: Supervision, **arguments: Any) -> None:
        os.environ.setdefault("TRL_EXPERIMENTAL_SILENCE", "1")
        super().__init__(course, supervision, **arguments, rollout_func=self._hand_over, reward_funcs=self._totals)
        assert course.rewards, "a GRPO stage has rewards"
        self._rewards = course.rewards
        self._rolled: list[tuple[Completion, Rollout]] = []

    def _hand_over(self, *_: Any) -> dict[str, Any]:
        completions = [completion for completion, _ in self._rolled]
        ids = {"prompt_ids": [c.prompt.ids for c in completions], "completion_ids": [c.ids for c in completions]}
        # The weights that wrote them are the ones in training, so there is nothing to correct for.
        return {**ids, "logprobs": None}

    def _totals(self, **_: Any) -> Scores:
        return [rollout.reward for _, rollout in self._rolled]

    def _roll(self, prompts: Sequence[Prompt], kind: RolloutKind, step: int) -> list[tuple[Completion, Rollout]]:
        """Groups of sampled answers, or for validation one greedy answer each, with their rewards."""
        recipe = self.course.recipe
        size, temperature = (recipe.num_generations, recipe.temperature) if kind == "rollout" else (1, 0)
        asked = [prompt for prompt in prompts for _ in range(size)]
        answers = self.supervision.speaker.answer(
            asked, recipe.max_completion_length, temperature, f"{recipe.seed}/{step}"
        )
        scores = self.supervision.control.wait_for(lambda: self._rewards.score(self._arguments(answers)))
        rolled = []
        for number, (answer, total) in enumerate(zip(answers, self._rewards.totals(scores), strict=True)):
            rewards = {"reward": total, "rewards": {name: each[number] for name, each in scores.items()}}
            rolled.append((answer, answer.record(kind, step, number // size).model_copy(update=rewards)))
        return rolled

    def _arguments(self, answers: Sequence[Completion]) -> Mapping[str, Any]:
        """As TRL gives them to a reward function; a copy, since a plug-in may change what it is given."""
        prompts = [answer.prompt for answer in answers]
        names = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
        columns = {name: [prompt.columns.get(name) for prompt in prompts] for name in names}
        replies = [
            [{"role": "assistant", "content": a.text, **({"reasoning_content": a.reasoning} if a.reasoning else {})}]
            for a in answers
        ]
        given = {
            "prompts": [prompt.messages for prompt in prompts],
            "completions": replies,
            "completion_ids": [answer.ids for answer in answers],
            "response": [prompt.reference for prompt in prompts],
            "trainer_state": self.state,
        }
        return copy.deepcopy(columns | given)

    def parts(self, rows: Sequence[Prompt]) -> Iterator[Part]:
        self._rolled = self._roll(rows, "rollout", self.step_in_run)
        rollouts = [rollout for _, rollout in self._rolled]
        batch = self._generate_and_score_completions([{"prompt": ""} for _ in rollouts])
        for rollout, advantage in zip(rollouts, batch["advantages"].tolist(), strict=True):
            rollout.advantage = advantage
        self.supervision.recorder.rollouts(rollouts)
        self.figures |= self._describe(rollouts)
        self.tokens += sum(len(answer.prompt.ids) + len(answer.ids) for answer, _ in self._rolled)
        total = int(batch.pop("num_items_in_batch"))
        # In order, not shuffled as TRL would, so that a group's prompt is read once.
        for places in in_pieces(range(len(rollouts)), self.micro_batch):
            part = {name: tensor[places[0] : places[-1] + 1] for name, tensor in batch.items()}
            tokens = part["completion_mask"].sum()
            yield part | {"num_items_in_batch": tokens}, int(tokens) / total

    def _describe(self, rollouts: list[Rollout]) -> dict[str, Any]:
        totals = _known([rollout.reward for rollout in rollouts])
        each = {name: _known([rollout.rewards[name] for rollout in rollouts]) for name in self._rewards.names}
        groups = in_pieces(rollouts, self.course.recipe.num_generations)
        return {
            "reward": fmean(totals) if totals else None,
            "reward_std": pstdev(totals) if totals else None,
            "rewards": {
                name: Spread(mean=fmean(scores), std=pstdev(scores)) for name, scores in each.items() if scores
            },
            "completion_length": fmean(rollout.tokens for rollout in rollouts),
            "cut_off_share": fmean(rollout.cut_off for rollout in rollouts),
            "flat_share": fmean(len(set(_known([one.reward for one in group]))) < 2 for group in groups),
        }

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids: torch.Tensor, mask: torch.Tensor, kept: int, *_: Any, **options: Any
    ) -> Any:
        """The reference's pass goes in micro-batches too."""
        options["batch_size"] = self.micro_batch
        return super()._get_per_token_logps_and_entropies(model, ids, mask, kept, **options)

    def validate(self) -> dict[str, float]:
        rollouts = [rollout for _, rollout in self._roll(self.course.validation, "validation", self.step_in_run - 1)]
        self.supervision.recorder.rollouts(rollouts)
        totals = _known([rollout.reward for rollout in rollouts])
        return {"eval_reward": fmean(totals)} if totals else {}
