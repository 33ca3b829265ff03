"""Groups of answers or of episodes, written by one set of weights."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import TYPE_CHECKING

from ..schema.recipe import Recipe
from .episodes import Played, Table
from .experience import Prompt, Track
from .policy import Request, Voice, Written

if TYPE_CHECKING:
    from ..models.adapters import Adapter

_POLL_SECONDS = 0.05


def answer(
    voice: Voice,
    adapter: "Adapter",
    prompts: Sequence[Prompt],
    most: int,
    temperature: float,
    seed: str,
    check: Callable[[], None],
) -> list[Played]:
    requests = [Request(prompt.ids, most, f"{seed}/{number}") for number, prompt in enumerate(prompts)]
    answers = [Played(prompt, prompt.messages, Track(prompt=prompt.ids)) for prompt in prompts]
    for played, written in zip(answers, voice.write(adapter, requests, temperature, check, apart=True), strict=True):
        played.add(written)
    return answers


class Players:
    def __init__(self, recipe: Recipe, voice: Voice, table: Table | None, check: Callable[[], None]) -> None:
        self._recipe, self._voice, self._table, self._check = recipe, voice, table, check
        self._at_once = min(recipe.concurrent_episodes, (table and table.environment.most_at_once) or 1024)
        # Validation may play beside the explorer.
        self._seats = threading.Semaphore(self._at_once)

    def play(
        self, adapter: "Adapter", prompts: Sequence[Prompt], size: int, temperature: float, step: int
    ) -> list[list[Played]]:
        recipe, asked = self._recipe, [prompt for prompt in prompts for _ in range(size)]
        seed = f"{recipe.seed}/{step}"
        if self._table:
            turn = partial(self._turn, adapter, temperature)
            found = self._together(
                [partial(self._episode, one, partial(turn, f"{seed}/{n}")) for n, one in enumerate(asked)]
            )
        else:
            found = answer(self._voice, adapter, asked, recipe.max_completion_length, temperature, seed, self._check)
        return [found[start : start + size] for start in range(0, len(found), size)]

    def _turn(self, adapter: "Adapter", temperature: float, seed: str, ids: list[int], room: int, turn: int) -> Written:
        request = Request(ids, min(room, self._recipe.max_completion_length), f"{seed}/{turn}")
        return self._voice.write(adapter, [request], temperature, self._check, apart=False)[0]

    def _episode(self, prompt: Prompt, write: Callable[[list[int], int, int], Written]) -> Played:
        assert self._table, "only an environment has episodes"
        with self._seats:
            self._check()
            return self._table.play(prompt, write)

    def _together(self, episodes: Sequence[Callable[[], Played]]) -> list[Played]:
        """On daemon threads, unlike an executor's, since an environment that hangs must not keep the engine alive."""
        outcomes = [Future[Played]() for _ in episodes]
        line = queue.SimpleQueue[tuple[Callable[[], Played], Future[Played]] | None]()
        threads = min(self._at_once, len(episodes))
        for item in (*zip(episodes, outcomes, strict=True), *[None] * threads):
            line.put(item)

        def work() -> None:
            while item := line.get():
                try:
                    item[1].set_result(item[0]())
                except BaseException as error:
                    item[1].set_exception(error)

        for _ in range(threads):
            threading.Thread(target=work, name="episode", daemon=True).start()
        for outcome in outcomes:
            while not wait([outcome], _POLL_SECONDS).done:
                self._check()
        return [outcome.result() for outcome in outcomes]
