"""Samples groups of completions, or plays groups of episodes, with one set of weights."""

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
    grammar: str | None = None,
) -> list[EpisodeResult]:
    """Sample one completion for each prompt, with the seed that comes with it."""
    requests = [SampleRequest(prompt.ids, most, seed, grammar) for prompt, seed in asked]
    answers = [EpisodeResult(prompt, prompt.messages, RolloutTokens(prompt=prompt.ids)) for prompt, _ in asked]
    completions = sampler.write(adapter, requests, temperature, check, isolated=True)
    for played, completion in zip(answers, completions, strict=True):
        played.add(completion)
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
        """Take `part`, which maps the number of prompts to this worker's shard of them."""
        self._recipe, self._sampler, self._runner, self._check, self._shard = recipe, sampler, table, check, part
        self._at_once = min(recipe.concurrent_episodes, (table and table.environment.most_at_once) or 1024)
        # Validation may play beside the explorer.
        self._slots = threading.Semaphore(self._at_once)

    def play(
        self, adapter: "Adapter", prompts: Sequence[Prompt], size: int, temperature: float, step: int
    ) -> list[list[EpisodeResult]]:
        """Return a group of `size` for each prompt. It is empty for a prompt in another worker's shard."""
        recipe, mine = self._recipe, self._shard(len(prompts))
        places = range(mine.start * size, mine.stop * size)
        asked = [(prompts[place // size], f"{recipe.seed}/{step}/{place}") for place in places]
        with self._sampler.holding(adapter):
            if self._runner:
                play = partial(self._episode, self._runner, adapter, temperature)
                found = self._play_all([partial(play, prompt, seed) for prompt, seed in asked])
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

        with self._slots:
            self._check()
            return runner.play(prompt, sample)

    def _play_all(self, episodes: Sequence[Callable[[], EpisodeResult]]) -> list[EpisodeResult]:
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
