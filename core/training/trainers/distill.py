"""On-policy distillation: the student samples, and learns the teacher's distribution at each of its own tokens."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from trl import DistillationConfig, DistillationTrainer
from trl.trainer.utils import add_fused_lm_head

from ...data.rendering import IGNORED, Example
from ...rollouts.types import Prompt
from ...schema.recipe import Recipe
from ..groups import fetch_groups
from ..ops.divergence import Divergence, OutputHead
from ..ops.tree import TreeScorer
from ..protocols import StageContext
from .batches import labelled, padded_states
from .mixin import MicroBatch, TrainerMixin
from .teacher import Teacher


class _Reply(NamedTuple):
    """The same tokens, after the student's prompt and after the teacher's."""

    student: Example
    teacher: Example


class Distill(TrainerMixin, DistillationTrainer):  # type: ignore[misc]
    """TRL's trainer is given no teacher: it would show both models one prompt, where each must read its own."""

    config = DistillationConfig

    @staticmethod
    def options(recipe: Recipe) -> dict[str, Any]:
        return recipe.model_dump(include={"beta", "max_completion_length", "temperature"})

    def __init__(self, context: StageContext, teacher: Teacher, **arguments: Any) -> None:
        heads = OutputHead.of(arguments["model"], "student"), teacher.head
        # For the parity check. TRL's other trainers add it themselves.
        add_fused_lm_head(arguments["model"].get_base_model())
        super().__init__(context, **arguments)
        self._teacher, self._vocabulary = teacher, min(len(head.weight) for head in heads)
        ours, theirs = (head.cut(self._vocabulary, self.args.device) for head in heads)
        self._divergence = Divergence(ours, theirs, self.beta, self.temperature, self.between_layers)
        self._prompts = {tuple(prompt.ids): prompt for prompt in self.stage_data.training}
        if reason := teacher.pack_prompts() if self.stage_data.recipe.fast_path else None:
            context.logger.log(f"The teacher reads its system prompt again for every row, as {reason}.")

    def _replies(self, written: Iterable[tuple[Prompt, list[int]]]) -> list[_Reply]:
        """Keep as much of each completion as both models can read."""
        found, plan = [], self._teacher.plan
        for prompt, completion in written:
            theirs = plan.ids(prompt)
            room = min(self.context.base.context - len(prompt.ids), plan.context - len(theirs))
            if ids := list(itertools.takewhile(self._vocabulary.__gt__, completion[: max(0, room)])):
                found.append(_Reply(*(Example(own + ids, [IGNORED] * len(own) + ids) for own in (prompt.ids, theirs))))
        return found

    def fetch(self, _rows: Sequence[Prompt]) -> list[_Reply]:
        groups, figures = fetch_groups(self.state.global_step + 1, self.rollout_source, [], self.context.logger)
        self.figures |= {name: figures.get(name) for name in ("completion_length", "cut_off_share", "policy_lag")}
        tracks = (track for group in groups for one in group for track in one.tracks)
        return self._replies((self._prompts[tuple(track.prompt)], track.ids) for track in tracks)

    @cached_property
    def held_out(self) -> Sequence[_Reply]:
        """The teacher's replies to the held-out prompts. On the student's own, no two steps could be compared."""
        data = self.stage_data
        most = data.recipe.max_completion_length
        return self._replies(self._teacher.replies(data.validation, most, self.context.control.check))

    def micro_batches(self, replies: Sequence[_Reply]) -> Iterator[MicroBatch]:
        total = sum(labelled(reply.student) for reply in replies)
        self.tokens += sum(len(reply.student.input_ids) for reply in replies)
        for items in self.split_shard(sorted(replies, key=lambda reply: reply.teacher.input_ids)):
            yield items, sum(labelled(reply.student) for reply in items) / total

    def examples(self, reply: _Reply) -> Sequence[Example]:
        return [reply.student]

    def forward(self, items: Sequence[_Reply]) -> tuple[Mapping[str, Any], Callable[[], None]]:
        # First, so that its activations are gone before the student's are made.
        taught, rows = self._teacher.states([reply.teacher for reply in items]), [reply.student for reply in items]
        if isinstance(self.scorer, TreeScorer):
            hidden = self.scorer.states(rows)
        else:
            with self.accelerator.autocast():
                hidden = padded_states(self.model.get_base_model(), rows)
        figures = {"loss": self._divergence.mean(hidden, taught)}
        if not self.model.training:
            labels = torch.tensor([label for row in rows for label in row.labels if label != IGNORED])
            figures["score"] = (self._divergence.student.likeliest(hidden).cpu() == labels).float().mean()
        return figures, lambda: None
