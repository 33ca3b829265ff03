"""Groups of answers or of episodes, written by one set of weights."""

import itertools
import queue
import threading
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
    for played, written in zip(
        answers, sampler.write(adapter, requests, temperature, check, isolated=True), strict=True
    ):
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
                turn = partial(self._turn, adapter, temperature)
                found = self._together([partial(self._episode, prompt, partial(turn, seed)) for prompt, seed in asked])
            else:
                found = answer(self._sampler, adapter, asked, recipe.max_completion_length, temperature, self._check)
        played = iter(found)
        return [list(itertools.islice(played, size)) if number in mine else [] for number in range(len(prompts))]

    def _turn(
        self, adapter: "Adapter", temperature: float, seed: str, ids: list[int], room: int, turn: int
    ) -> Completion:
        request = SampleRequest(ids, min(room, self._recipe.max_completion_length), f"{seed}/{turn}")
        return self._sampler.write(adapter, [request], temperature, self._check, isolated=False)[0]

    def _episode(self, prompt: Prompt, write: Callable[[list[int], int, int], Completion]) -> EpisodeResult:
        assert self._table, "only an environment has episodes"
        with self._seats:
            self._check()
            return self._table.play(prompt, write)

    def _together(self, episodes: Sequence[Callable[[], EpisodeResult]]) -> list[EpisodeResult]:
        outcomes = [Future[EpisodeResult]() for _ in episodes]
        line = queue.SimpleQueue[tuple[Future[EpisodeResult], Callable[[], EpisodeResult]] | None]()
        threads = min(self._at_once, len(episodes))
        for item in (*zip(outcomes, episodes, strict=True), *[None] * threads):
            line.put(item)

        def work() -> None:
            while item := line.get():
                settle(*item)

        for _ in range(threads):
            in_background(work, name="episode")
        for outcome in outcomes:
            while not wait([outcome], _POLL_SECONDS).done:
                self._check()
        return [outcome.result() for outcome in outcomes]
