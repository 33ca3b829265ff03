"""The default rollout source: the explorer samples groups, and scores GRPO's, in a thread beside the trainer."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ..models import runtime
from ..rollouts import judge
from ..rollouts.buffer import open_buffer
from ..rollouts.episode import EpisodeResult, EpisodeRunner
from ..rollouts.explorer import Explorer, Fetch
from ..rollouts.group import GroupRollout
from ..rollouts.scoring import Scorer, unscored
from ..rollouts.selector import TaskSelector
from ..rollouts.synchronizer import Synchronizer, staleness_bound
from ..rollouts.types import ExperienceBatch, Prompt
from ..schema.budget import CapReachedError
from ..schema.exploration import Exploration
from ..schema.recipe import Recipe
from ..schema.training import Finding, RolloutKind
from .best_step import Evaluation
from .control import HaltedError
from .evaluator import EvalSampler
from .findings import warning
from .planning.auto_config import rows_in_a_step
from .planning.base import Planner
from .planning.checks import reward_findings
from .planning.stage_plan import StagePlan
from .protocols import Groups, RolloutSource, StageContext

if TYPE_CHECKING:
    from ..models.adapters import Adapter


@dataclass(frozen=True)
class _Roller:
    """Rolls out and scores prompts. It holds nothing of the model, since a thread stuck in a user's code keeps it."""

    recipe: Recipe
    rollout: GroupRollout
    score: Callable[[Sequence[Sequence[EpisodeResult]], RolloutKind, int], Groups]
    steps_before: int

    def __call__(self, kind: RolloutKind, adapter: "Adapter", prompts: Sequence[Prompt], step: int) -> Groups:
        """Return a group of sampled rollouts for each prompt or, for validation, one greedy rollout."""
        recipe, step = self.recipe, self.steps_before + step
        size, temperature = (recipe.group_size, recipe.temperature) if kind == "rollout" else (1, 0)
        return self.score(self.rollout.play(adapter, prompts, size, temperature, step), kind, step)


class ExplorerSource(RolloutSource):
    def __init__(self, context: StageContext, eval_sampler: EvalSampler) -> None:
        recipe, sampler, episodes = context.spec.recipe, eval_sampler.sampler, None
        self._context, self._recipe, self._logger, self._eval_sampler = context, recipe, context.logger, eval_sampler
        self._synced, self.is_outside = context.folder / "weights", sampler.is_outside
        if context.environment:
            limit = recipe.length_within(sampler.context)
            episodes = EpisodeRunner(context.environment, context.aux_client, sampler.renderer, recipe.max_turns, limit)
        self._reward_arguments: dict[str, Any] = {}
        scorer = context.rewards and Scorer(
            context.rewards, context.judge, recipe.reward_shaping, self._reward_arguments
        )
        rollout = GroupRollout(recipe, sampler, episodes, context.rollout_task.check, context.process_group.shard)
        self._roll = _Roller(recipe, rollout, scorer.score if scorer else unscored, context.spec.steps_before)
        self._synchronizer: Synchronizer[Fetch] | None = None

    @staticmethod
    def preflight(planner: Planner, plan: StagePlan) -> Iterator[Finding]:
        if plan.rewards and plan.chosen:
            yield from reward_findings(plan.rewards, plan.chosen.training)
        if (
            plan.rewards
            and plan.recipe.judge
            and (doubt := judge.warning_about(planner.services.store, plan.recipe.judge))
        ):
            yield warning("weak_judge", doubt, "")

    def begin(self, trainer_state: Any) -> None:
        self._reward_arguments["trainer_state"] = trainer_state

    def published(self) -> tuple[int, "Adapter"]:
        return self._eval_sampler.snapshots.take()

    @contextlib.contextmanager
    def running(self, steps_done: int) -> Iterator[None]:
        recipe, data = self._recipe, self._context.spec.data
        shutil.rmtree(self._synced, ignore_errors=True)
        with runtime.TORCH_STATE_LOCK.released():
            self._eval_sampler.sampler.prepare()
        buffer = open_buffer(recipe.storage_type, self._context.buffer_folder, steps_done)
        if kept := len(buffer):
            self._logger.log(f"The buffer still holds the experience for {kept:,} of the steps to come.")
        history = None
        if recipe.task_selector == "signal":
            history = self._logger.rewards_by_step() | {step: batch.rewards for step, batch in buffer.items()}
        # Where the explorer can run ahead, the batch before may or may not have ended, so it never counts.
        delay = min(staleness_bound(recipe) if recipe.sync_style != "fixed" else recipe.scheduled_lag, 1)
        selector = TaskSelector(data.training, rows_in_a_step(recipe), recipe.seed, steps_done, history, delay)
        self._synchronizer = synchronizer = Synchronizer[Fetch](
            recipe, buffer, steps_done, lambda state: self._logger.update(exploration=state)
        )
        steps = range(steps_done + 1, data.steps + 1)
        explorer = Explorer(
            synchronizer, selector, functools.partial(self._roll, "rollout"), steps, recipe.max_failed_share
        )
        try:
            yield
        finally:
            self._context.rollout_task.stop.set()
            self._eval_sampler.sampler.close()
            with runtime.TORCH_STATE_LOCK.released():
                try:
                    synchronizer.close()
                finally:
                    explorer.join()
            shutil.rmtree(self._synced, ignore_errors=True)

    def _publish(self) -> Fetch:
        snapshots = self._eval_sampler.snapshots
        if self._recipe.sync_method == "checkpoint":
            return snapshots.through_folder(self._synced / str(snapshots.step), self._context.rollout_task)
        adapter = snapshots.take()[1]
        return lambda: adapter

    @contextlib.contextmanager
    def _pausing_at_a_cap(self) -> Iterator[None]:
        try:
            yield
        except CapReachedError as error:
            self._logger.restate(warning("cap_reached", str(error), ""))
            # With the last step learned, there is only a validation to lose.
            if not self._context.control.finishing:
                self._context.control.halt_as = "paused"
                raise HaltedError from None

    def take(self, step: int) -> tuple[Groups, dict[str, Any]]:
        """Return all workers' groups, and the metrics of the explorer that is furthest behind."""

        def own() -> tuple[ExperienceBatch, Exploration]:
            assert self._synchronizer, "the explorer is running"
            with runtime.TORCH_STATE_LOCK.released(), self._pausing_at_a_cap():
                return self._synchronizer.take(step, self._publish, self._context.control.check)

        batches, states = zip(*self._context.process_group.all_gather(own), strict=True)
        behind = max(states, key=lambda state: state.policy_lag)
        return _joined([batch.groups for batch in batches]), behind.model_dump(include={"policy_lag", "buffer_depth"})

    def validate(self, step: int) -> Evaluation:

        prompts = self._context.spec.data.validation

        def own() -> Groups:
            with runtime.TORCH_STATE_LOCK.released():
                adapter = self._eval_sampler.snapshots.take()[1]
            with self._pausing_at_a_cap():
                return self._context.control.wait_for(
                    functools.partial(self._roll, "validation", adapter, prompts, step)
                )
            return [[] for _ in prompts]

        rollouts = [one.rollout for group in _joined(self._context.process_group.all_gather(own)) for one in group]
        self._logger.rollouts(rollouts)
        self._logger.count_validation(len(rollouts), sum(bool(rollout.error) for rollout in rollouts))
        totals = [rollout.reward for rollout in rollouts if rollout.reward is not None]
        # A judge scores only groups. What is left of the reward may fall as the whole rises, so it chooses no step.
        scores = [] if self._recipe.judge else [rollout.reward for rollout in rollouts]
        return Evaluation({"eval_reward": fmean(totals)} if totals else {}, scores)


def _joined(parts: Sequence[Groups]) -> Groups:
    """Merge the workers' groups. Each was rolled out by one worker, and is empty for the others."""
    return [[one for group in same for one in group] for same in zip(*parts, strict=True)]
