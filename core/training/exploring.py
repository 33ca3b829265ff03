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
from ..rollouts.episodes import Table
from ..rollouts.experience import Batch, Experience, Prompt
from ..rollouts.explorer import Explorer, Fetch
from ..rollouts.players import Players
from ..rollouts.relay import Relay, staleness_bound
from ..rollouts.scoring import Scorer
from ..rollouts.selector import Selector
from ..schema.budget import CapReachedError
from ..schema.exploration import Exploration
from ..schema.recipe import Recipe
from ..schema.training import RolloutKind
from .choices import rows_in_a_step
from .company import Company
from .control import HaltedError
from .course import Course
from .crew import Crew
from .evaluation import Evaluation
from .findings import warning
from .progress import Recorder
from .speaker import Speaker

Groups = list[list[Experience]]


@dataclass(frozen=True)
class _Roller:
    """It holds nothing of the model, since a thread that is stuck in a user's code keeps it."""

    recipe: Recipe
    players: Players
    scorer: Scorer
    steps_before: int

    def __call__(self, kind: RolloutKind, adapter: Adapter, prompts: Sequence[Prompt], step: int) -> Groups:
        """Groups of sampled plays, or for validation one greedy play each."""
        recipe, step = self.recipe, self.steps_before + step
        size, temperature = (recipe.num_generations, recipe.temperature) if kind == "rollout" else (1, 0)
        return self.scorer.score(self.players.play(adapter, prompts, size, temperature, step), kind, step)


class Exploring:
    """Its calls are for the trainer's thread, which holds `GLOBALS`."""

    def __init__(self, course: Course, company: Company, crew: Crew, speaker: Speaker, recorder: Recorder) -> None:
        self._recipe, self._steps, self._crew = course.recipe, course.steps, crew
        self._speaker, self._recorder = speaker, recorder
        self._task, self._buffer_folder = company.task, company.buffer_folder
        recipe, voice, table = course.recipe, speaker.voice, None
        if company.environment:
            limit = recipe.length_within(voice.context)
            table = Table(company.environment, company.consultant, voice.renderer, recipe.max_turns, limit)
        self.extras: dict[str, Any] = {}
        self.is_outside = voice.is_outside
        scorer = Scorer(company.rewards, company.judge, recipe.reward_shaping, self.extras)
        players = Players(recipe, voice, table, self._task.check, crew.part)
        self._roll = _Roller(recipe, players, scorer, recorder.in_run(0))
        self._relay: Relay[Fetch] | None = None

    @contextlib.contextmanager
    def running(self, tasks: Sequence[Prompt], steps_done: int, folder: Path) -> Iterator[None]:
        recipe, self._synced = self._recipe, folder / "weights"
        shutil.rmtree(self._synced, ignore_errors=True)
        with runtime.GLOBALS.aside():
            self._speaker.voice.prepare()
        buffer = open_buffer(recipe.storage_type, self._buffer_folder or folder / "buffer", steps_done)
        if kept := len(buffer):
            self._recorder.log(f"The buffer still holds the experience for {kept:,} of the steps to come.")
        history = None
        if recipe.task_selector == "signal":
            history = self._recorder.rewards_by_step() | {step: batch.rewards for step, batch in buffer.items()}
        # Where the explorer can run ahead, the batch before may or may not have ended, so it never counts.
        delay = min(staleness_bound(recipe) if recipe.sync_style != "fixed" else recipe.scheduled_lag, 1)
        selector = Selector(tasks, rows_in_a_step(recipe), recipe.seed, steps_done, history, delay)
        self._relay = relay = Relay[Fetch](
            recipe, buffer, steps_done, lambda state: self._recorder.update(exploration=state)
        )
        steps = range(steps_done + 1, self._steps + 1)
        explorer = Explorer(relay, selector, functools.partial(self._roll, "rollout"), steps, recipe.max_failed_share)
        try:
            yield
        finally:
            self._task.stop.set()
            self._speaker.voice.close()
            with runtime.GLOBALS.aside():
                try:
                    relay.close()
                finally:
                    explorer.join()
            shutil.rmtree(self._synced, ignore_errors=True)

    def _publish(self) -> Fetch:
        snapshots = self._speaker.snapshots
        if self._recipe.sync_method == "checkpoint":
            return snapshots.by_way_of(self._synced / str(snapshots.step), self._task)
        adapter = snapshots.take()[1]
        return lambda: adapter

    @contextlib.contextmanager
    def _pausing_at_a_cap(self) -> Iterator[None]:
        try:
            yield
        except CapReachedError as error:
            self._recorder.restate(warning("cap_reached", str(error), ""))
            # With the last step learned, there is only a validation to lose.
            if not self._speaker.control.finishing:
                self._speaker.control.halt_as = "paused"
                raise HaltedError from None

    def take(self, step: int) -> tuple[Groups, dict[str, Any]]:
        """All workers' groups, and the figures of the explorer that is furthest behind."""

        def own() -> tuple[Batch, Exploration]:
            assert self._relay, "the explorer is running"
            with runtime.GLOBALS.aside(), self._pausing_at_a_cap():
                return self._relay.take(step, self._publish, self._speaker.control.check)

        batches, states = zip(*self._crew.each(own), strict=True)
        behind = max(states, key=lambda state: state.policy_lag)
        return _joined([batch.groups for batch in batches]), behind.model_dump(include={"policy_lag", "buffer_depth"})

    def validate(self, prompts: Sequence[Prompt], step: int) -> Evaluation:
        """Records the plays, and returns their figures."""

        def own() -> Groups:
            with runtime.GLOBALS.aside():
                adapter = self._speaker.snapshots.take()[1]
            with self._pausing_at_a_cap():
                return self._speaker.control.wait_for(
                    functools.partial(self._roll, "validation", adapter, prompts, step)
                )
            return [[] for _ in prompts]

        rollouts = [one.rollout for group in _joined(self._crew.each(own)) for one in group]
        self._recorder.rollouts(rollouts)
        self._recorder.count_validation(len(rollouts), sum(bool(rollout.error) for rollout in rollouts))
        totals = [rollout.reward for rollout in rollouts if rollout.reward is not None]
        # A judge scores only groups. What is left of the reward may fall as the whole rises, so it chooses no step.
        scores = [] if self._recipe.judge else [rollout.reward for rollout in rollouts]
        return Evaluation({"eval_reward": fmean(totals)} if totals else {}, scores)


def _joined(parts: Sequence[Groups]) -> Groups:
    """Each group was played by one worker, and is empty for the others."""
    return [[one for group in same for one in group] for same in zip(*parts, strict=True)]
