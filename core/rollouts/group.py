"""Groups of answers or of episodes, written by one set of weights."""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING

from ..common.operation import in_background, settle
from ..schema.recipe import Recipe
from .episode import EpisodeResult, EpisodeRunner
from .sampler import Completion, Sampler, SampleRequest
from .types import Prompt, RolloutTokens

if TYPE_CHECKING:
    from ..models.adapters import Adapter

_POLL_SECONDS = 0.05


def answer(
    sampler: Sampler,
    adapter: "Adapter",
    asked: Sequence[tuple[Prompt, str]],
    most: int,
    temperature: float,
    check: Callable[[], None],
) -> list[EpisodeResult]:
    """Each prompt comes with its seed."""
    requests = [SampleRequest(prompt.ids, most, seed) for prompt, seed in asked]
    answers = [EpisodeResult(prompt, prompt.messages, RolloutTokens(prompt=prompt.ids)) for prompt, _ in asked]
    completions = sampler.write(adapter, requests, temperature, check, isolated=True)
    for played, written in zip(answers, completions, strict=True):
        played.add(written)
    return answers


class GroupRollout:
    def __init__(
        self,
        recipe: Recipe,
        sampler: Sampler,
        table: EpisodeRunner | None,
        check: Callable[[], None],
        part: Callable[[int], range] = range,
    ) -> None:
        """Given the number of prompts, `part` says which are played here. Other workers play the rest."""
        self._part = part
        self._recipe, self._sampler, self._table, self._check = recipe, sampler, table, check
        self._at_once = min(recipe.concurrent_episodes, (table and table.environment.most_at_once) or 1024)
        # Validation may play beside the explorer.
        self._seats = threading.Semaphore(self._at_once)

    def play(
        self, adapter: "Adapter", prompts: Sequence[Prompt], size: int, temperature: float, step: int
    ) -> list[list[EpisodeResult]]:
        """A group for each prompt, which is empty if it is not played here."""
        recipe, mine = self._recipe, self._part(len(prompts))
        places = range(mine.start * size, mine.stop * size)
        asked = [(prompts[place // size], f"{recipe.seed}/{step}/{place}") for place in places]
        with self._sampler.holding(adapter):
            if self._table:
                found = self._together(
                    [partial(self._episode, self._table, adapter, temperature, *one) for one in asked]
                )
            else:
                found = answer(self._sampler, adapter, asked, recipe.max_completion_length, temperature, self._check)
        played = iter(found)
        return [list(itertools.islice(played, size)) if number in mine else [] for number in range(len(prompts))]

    def _episode(
        self, runner: EpisodeRunner, adapter: "Adapter", temperature: float, prompt: Prompt, seed: str
    ) -> EpisodeResult:
        def sample(ids: list[int], room: int, turn: int) -> Completion:
            request = SampleRequest(ids, min(room, self._recipe.max_completion_length), f"{seed}/{turn}")
            return self._sampler.write(adapter, [request], temperature, self._check, isolated=False)[0]

        with self._seats:
            self._check()
            return runner.play(prompt, sample)

    def _together(self, episodes: Sequence[Callable[[], EpisodeResult]]) -> list[EpisodeResult]:
        """Play episodes on daemon threads, so that an environment that hangs cannot hold up a cancel."""
        outcomes = [Future[EpisodeResult]() for _ in episodes]
        waiting = deque(zip(outcomes, episodes, strict=True))

        def work() -> None:
            with contextlib.suppress(IndexError):
                while True:
                    settle(*waiting.popleft())

        for _ in range(min(self._at_once, len(episodes))):
            in_background(work, name="episode")
        for outcome in outcomes:
            while not wait([outcome], _POLL_SECONDS).done:
                self._check()
        return [outcome.result() for outcome in outcomes]
