"""A GRPO stage's explorer, as its trainer sees it."""

import contextlib
import functools
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..models import runtime
from ..models.adapters import Adapter
from ..rollouts.buffer import open_buffer
from ..rollouts.consulting import Consultant
from ..rollouts.episodes import Table
from ..rollouts.experience import Batch, Experience, Prompt
from ..rollouts.explorer import Explorer, Fetch
from ..rollouts.judge import Judge
from ..rollouts.players import Players
from ..rollouts.relay import Relay
from ..rollouts.rewards import JUDGE
from ..rollouts.scoring import Scorer
from ..rollouts.selector import Selector
from ..schema.budget import CapReachedError
from ..schema.exploration import Exploration
from ..schema.recipe import Recipe
from ..schema.task import Task
from ..schema.training import Rollout, RolloutKind, Run
from .choices import rows_in_a_step
from .control import HaltedError
from .layout import Layout
from .progress import Recorder
from .selection import warning
from .speaker import Speaker
from .workshop import Workshop


@dataclass(frozen=True)
class _Roller:
    """It holds nothing of the model, since a thread that is stuck in a user's code keeps it."""

    recipe: Recipe
    players: Players
    scorer: Scorer
    steps_before: int

    def __call__(
        self, kind: RolloutKind, adapter: Adapter, prompts: Sequence[Prompt], step: int
    ) -> list[list[Experience]]:
        """Groups of sampled plays, or for validation one greedy play each."""
        recipe, step = self.recipe, self.steps_before + step
        size, temperature = (recipe.num_generations, recipe.temperature) if kind == "rollout" else (1, 0)
        return self.scorer.score(self.players.play(adapter, prompts, size, temperature, step), kind, step)


class Exploring:
    """Its calls are for the trainer's thread, which holds `GLOBALS`."""

    def __init__(self, shop: Workshop, run: Run, layout: Layout, speaker: Speaker, recorder: Recorder) -> None:
        assert layout.rewards, "a stage that plays has rewards"
        self._recipe, self._steps, self._speaker, self._recorder = (
            layout.recipe,
            layout.summary.steps,
            speaker,
            recorder,
        )
        self._show = lambda state: shop.store.runs.update(run.run, exploration=state)
        self._task, recipe, voice = Task(), layout.recipe, speaker.voice
        consultant, table, judge = Consultant(shop.store, shop.dispatcher, self._task, run.run), None, None
        if layout.environment:
            limit = min(recipe.max_length, voice.context)
            table = Table(layout.environment, consultant, voice.renderer, recipe.max_turns, limit)
        if JUDGE in recipe.rewards and recipe.judge_model:
            judge = Judge(shop.store, consultant, recipe.judge_model, shop.store.archetypes.get(run.archetype).rubric)
        elsewhere = shop.store.settings.current.buffer_path
        self._buffer_folder = Path(elsewhere, f"{run.unique_name}-{layout.summary.first_step}") if elsewhere else None
        self.extras: dict[str, Any] = {}
        scorer = Scorer(layout.rewards, judge, recipe.reward_shaping, self.extras)
        self._roll = _Roller(recipe, Players(recipe, voice, table, self._task.check), scorer, recorder.in_run(0))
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
        self._relay = relay = Relay[Fetch](recipe, buffer, steps_done, self._show)
        skips = recipe.task_selector == "signal"
        selector = Selector(tasks, rows_in_a_step(recipe), recipe.seed, steps_done, skips=skips)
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

    def take(self, step: int) -> tuple[Batch, Exploration]:
        assert self._relay, "the explorer is running"
        with runtime.GLOBALS.aside(), self._pausing_at_a_cap():
            return self._relay.take(step, self._publish, self._speaker.control.check)

    def validate(self, prompts: Sequence[Prompt], step: int) -> list[Rollout]:
        with runtime.GLOBALS.aside():
            adapter = self._speaker.snapshots.take()[1]
        with self._pausing_at_a_cap():
            groups = self._speaker.control.wait_for(functools.partial(self._roll, "validation", adapter, prompts, step))
            return [one.rollout for group in groups for one in group]
        return []
