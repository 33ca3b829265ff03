"""A GRPO stage's explorer, as its trainer sees it."""

import contextlib
import functools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from ..models import runtime
from ..models.adapters import Adapter
from ..rollouts.buffer import open_buffer
from ..rollouts.episode import EpisodeRunner
from ..rollouts.explorer import Explorer, Fetch
from ..rollouts.group import GroupRollout
from ..rollouts.scoring import Scorer
from ..rollouts.selector import TaskSelector
from ..rollouts.synchronizer import Synchronizer, staleness_bound
from ..rollouts.types import Experience, ExperienceBatch, Prompt
from ..schema.budget import CapReachedError
from ..schema.exploration import Exploration
from ..schema.recipe import Recipe
from ..schema.training import RolloutKind
from .best_step import Evaluation
from .control import HaltedError
from .eval_sampler import EvalSampler
from .findings import warning
from .metrics import MetricsLogger
from .planning.auto_config import rows_in_a_step
from .process_group import ProcessGroup
from .rollout_context import RolloutContext
from .stage_data import StageData

Groups = list[list[Experience]]


@dataclass(frozen=True)
class _Roller:
    """It holds nothing of the model, since a thread that is stuck in a user's code keeps it."""

    recipe: Recipe
    players: GroupRollout
    scorer: Scorer
    steps_before: int

    def __call__(self, kind: RolloutKind, adapter: Adapter, prompts: Sequence[Prompt], step: int) -> Groups:
        """Groups of sampled plays, or for validation one greedy play each."""
        recipe, step = self.recipe, self.steps_before + step
        size, temperature = (recipe.num_generations, recipe.temperature) if kind == "rollout" else (1, 0)
        return self.scorer.score(self.players.play(adapter, prompts, size, temperature, step), kind, step)


class ExplorerSource:
    """Its calls are for the trainer's thread, which holds `GLOBALS`."""

    def __init__(
        self,
        stage_data: StageData,
        rollout_context: RolloutContext,
        process_group: ProcessGroup,
        eval_sampler: EvalSampler,
        logger: MetricsLogger,
    ) -> None:
        self._recipe, self._steps, self._process_group = stage_data.recipe, stage_data.steps, process_group
        self._eval_sampler, self._logger = eval_sampler, logger
        self._task, self._buffer_folder = rollout_context.task, rollout_context.buffer_folder
        recipe, sampler, table = stage_data.recipe, eval_sampler.sampler, None
        if rollout_context.environment:
            limit = recipe.length_within(sampler.context)
            table = EpisodeRunner(
                rollout_context.environment, rollout_context.aux_client, sampler.renderer, recipe.max_turns, limit
            )
        self.extras: dict[str, Any] = {}
        self.is_outside = sampler.is_outside
        scorer = Scorer(rollout_context.rewards, rollout_context.judge, recipe.reward_shaping, self.extras)
        players = GroupRollout(recipe, sampler, table, self._task.check, process_group.part)
        self._roll = _Roller(recipe, players, scorer, logger.in_run(0))
        self._synchronizer: Synchronizer[Fetch] | None = None

    @contextlib.contextmanager
    def running(self, tasks: Sequence[Prompt], steps_done: int, folder: Path) -> Iterator[None]:
        recipe, self._synced = self._recipe, folder / "weights"
        shutil.rmtree(self._synced, ignore_errors=True)
        with runtime.TORCH_STATE_LOCK.released():
            self._eval_sampler.sampler.prepare()
        buffer = open_buffer(recipe.storage_type, self._buffer_folder or folder / "buffer", steps_done)
        if kept := len(buffer):
            self._logger.log(f"The buffer still holds the experience for {kept:,} of the steps to come.")
        history = None
        if recipe.task_selector == "signal":
            history = self._logger.rewards_by_step() | {step: batch.rewards for step, batch in buffer.items()}
        # Where the explorer can run ahead, the batch before may or may not have ended, so it never counts.
        delay = min(staleness_bound(recipe) if recipe.sync_style != "fixed" else recipe.scheduled_lag, 1)
        selector = TaskSelector(tasks, rows_in_a_step(recipe), recipe.seed, steps_done, history, delay)
        self._synchronizer = synchronizer = Synchronizer[Fetch](
            recipe, buffer, steps_done, lambda state: self._logger.update(exploration=state)
        )
        steps = range(steps_done + 1, self._steps + 1)
        explorer = Explorer(
            synchronizer, selector, functools.partial(self._roll, "rollout"), steps, recipe.max_failed_share
        )
        try:
            yield
        finally:
            self._task.stop.set()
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
            return snapshots.by_way_of(self._synced / str(snapshots.step), self._task)
        adapter = snapshots.take()[1]
        return lambda: adapter

    @contextlib.contextmanager
    def _pausing_at_a_cap(self) -> Iterator[None]:
        try:
            yield
        except CapReachedError as error:
            self._logger.restate(warning("cap_reached", str(error), ""))
            # With the last step learned, there is only a validation to lose.
            if not self._eval_sampler.control.finishing:
                self._eval_sampler.control.halt_as = "paused"
                raise HaltedError from None

    def take(self, step: int) -> tuple[Groups, dict[str, Any]]:
        """All workers' groups, and the figures of the explorer that is furthest behind."""

        def own() -> tuple[ExperienceBatch, Exploration]:
            assert self._synchronizer, "the explorer is running"
            with runtime.TORCH_STATE_LOCK.released(), self._pausing_at_a_cap():
                return self._synchronizer.take(step, self._publish, self._eval_sampler.control.check)

        batches, states = zip(*self._process_group.each(own), strict=True)
        behind = max(states, key=lambda state: state.policy_lag)
        return _joined([batch.groups for batch in batches]), behind.model_dump(include={"policy_lag", "buffer_depth"})

    def validate(self, prompts: Sequence[Prompt], step: int) -> Evaluation:
        """Records the plays, and returns their figures."""

        def own() -> Groups:
            with runtime.TORCH_STATE_LOCK.released():
                adapter = self._eval_sampler.snapshots.take()[1]
            with self._pausing_at_a_cap():
                return self._eval_sampler.control.wait_for(
                    functools.partial(self._roll, "validation", adapter, prompts, step)
                )
            return [[] for _ in prompts]

        rollouts = [one.rollout for group in _joined(self._process_group.each(own)) for one in group]
        self._logger.rollouts(rollouts)
        self._logger.count_validation(len(rollouts), sum(bool(rollout.error) for rollout in rollouts))
        totals = [rollout.reward for rollout in rollouts if rollout.reward is not None]
        # A judge scores only groups. What is left of the reward may fall as the whole rises, so it chooses no step.
        scores = [] if self._recipe.judge else [rollout.reward for rollout in rollouts]
        return Evaluation({"eval_reward": fmean(totals)} if totals else {}, scores)


def _joined(parts: Sequence[Groups]) -> Groups:
    """Each group was played by one worker, and is empty for the others."""
    return [[one for group in same for one in group] for same in zip(*parts, strict=True)]
