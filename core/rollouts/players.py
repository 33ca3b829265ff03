"""Groups of answers or of episodes, written by one set of weights."""

import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING

from ..schema.recipe import Recipe
from ..schema.task import in_background, settle
from .episodes import Played, Table
from .experience import Prompt, Track
from .policy import Request, Voice, Written

if TYPE_CHECKING:
    from ..models.adapters import Adapter

_POLL_SECONDS = 0.05


def answer(
    voice: Voice,
    adapter: "Adapter",
    asked: Sequence[tuple[Prompt, str]],
    most: int,
    temperature: float,
    check: Callable[[], None],
) -> list[Played]:
    """Each prompt comes with its seed."""
    requests = [Request(prompt.ids, most, seed) for prompt, seed in asked]
    answers = [Played(prompt, prompt.messages, Track(prompt=prompt.ids)) for prompt, _ in asked]
    for played, written in zip(answers, voice.write(adapter, requests, temperature, check, isolated=True), strict=True):
        played.add(written)
    return answers


class Players:
    def __init__(
        self,
        recipe: Recipe,
        voice: Voice,
        table: Table | None,
        check: Callable[[], None],
        part: Callable[[int], range] = range,
    ) -> None:
        """Given the number of prompts, `part` says which are played here. Other workers play the rest."""
        self._part = part
        self._recipe, self._voice, self._table, self._check = recipe, voice, table, check
        self._at_once = min(recipe.concurrent_episodes, (table and table.environment.most_at_once) or 1024)
        # Validation may play beside the explorer.
        self._seats = threading.Semaphore(self._at_once)

    def play(
        self, adapter: "Adapter", prompts: Sequence[Prompt], size: int, temperature: float, step: int
    ) -> list[list[Played]]:
        """A group for each prompt, which is empty if it is not played here."""
        recipe, mine = self._recipe, self._part(len(prompts))
        places = range(mine.start * size, mine.stop * size)
        asked = [(prompts[place // size], f"{recipe.seed}/{step}/{place}") for place in places]
        with self._voice.holding(adapter):
            if self._table:
                turn = partial(self._turn, adapter, temperature)
                found = self._together([partial(self._episode, prompt, partial(turn, seed)) for prompt, seed in asked])
            else:
                found = answer(self._voice, adapter, asked, recipe.max_completion_length, temperature, self._check)
        played = iter(found)
        return [list(itertools.islice(played, size)) if number in mine else [] for number in range(len(prompts))]

    def _turn(self, adapter: "Adapter", temperature: float, seed: str, ids: list[int], room: int, turn: int) -> Written:
        request = Request(ids, min(room, self._recipe.max_completion_length), f"{seed}/{turn}")
        return self._voice.write(adapter, [request], temperature, self._check, isolated=False)[0]

    def _episode(self, prompt: Prompt, write: Callable[[list[int], int, int], Written]) -> Played:
        assert self._table, "only an environment has episodes"
        with self._seats:
            self._check()
            return self._table.play(prompt, write)

    def _together(self, episodes: Sequence[Callable[[], Played]]) -> list[Played]:
        outcomes = [Future[Played]() for _ in episodes]
        line = queue.SimpleQueue[tuple[Future[Played], Callable[[], Played]] | None]()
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
