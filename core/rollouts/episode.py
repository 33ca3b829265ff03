"""The episode loop, and its use on tokens. These only ever grow, so what is trained is what the policy really saw."""

import contextlib
import logging
import math
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ..common.errors import CancelledError, GreenroomError, InvalidInputError
from ..data.dialects.messages import Messages
from ..data.rendering import Renderer
from ..schema.budget import CapReachedError
from .aux_models import AuxModelClient
from .environments.base import Action, Environment, Episode, Observation, TaskRow
from .sampler import Completion
from .types import Prompt, RolloutTokens

log = logging.getLogger(__name__)
MOST_DEMONSTRATED_TURNS = 1000


def run_episode(
    episode: Episode[Action], act: Callable[[int], Action], observe: Callable[[Observation], None], max_turns: int
) -> bool:
    """Alternate observations and actions, and return whether the episode ended in time. `act` gets the turn, from 0."""
    observe(seen := episode.reset())
    for turn in range(max_turns):
        if seen.done:
            break
        observe(seen := episode.step(act(turn)))
    return seen.done


def close_episode(episode: Episode[str], environment: str) -> None:
    """Close an episode and only log a failure, since its result still holds."""
    try:
        episode.close()
    except Exception:
        log.exception("An episode of %s could not be closed", environment)


def play_through(episode: Episode[str], choose: Callable[[], str]) -> Messages:
    """Play a demonstration with a scripted policy, and return its messages up to the last action."""
    messages: Messages = []

    def observe(seen: Observation) -> None:
        if seen.system and not messages:
            messages.append({"role": "system", "content": seen.system})
        if not seen.done:
            messages.append({"role": "user", "content": seen.text})

    def act(_: int) -> str:
        messages.append({"role": "assistant", "content": (action := choose())})
        return action

    with contextlib.closing(episode):
        if run_episode(episode, act, observe, MOST_DEMONSTRATED_TURNS):
            return messages
    raise InvalidInputError(f"A demonstration had not ended after {MOST_DEMONSTRATED_TURNS} turns. Make it end.")


@dataclass
class EpisodeResult:
    """The messages, tokens and rewards of an episode, or of a single completion."""

    prompt: Prompt
    prefix: Messages
    track: RolloutTokens
    turns: list[Completion] = field(default_factory=list)
    rest: Messages = field(default_factory=list)
    """From the policy's first turn to its last."""
    closing: str = ""
    rewards: Counter[str] = field(default_factory=Counter)
    stats: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    @property
    def is_episode(self) -> bool:
        return self.prefix is not self.prompt.messages

    def add(self, completion: Completion) -> None:
        self.turns.append(completion)
        reasoning = {"reasoning_content": completion.reasoning} if completion.reasoning else {}
        self.rest.append({"role": "assistant", "content": completion.text, **reasoning})
        self.extend(completion.ids, completion.logprobs, own=True)

    def extend(self, ids: list[int], logprobs: list[float], *, own: bool) -> None:
        self.track.ids += ids
        self.track.own += [own] * len(ids)
        self.track.logprobs += logprobs or [0.0] * len(ids)

    def add_rewards(self, seen: Observation) -> None:
        if not all(map(math.isfinite, (*seen.rewards.values(), *seen.stats.values()))):
            raise GreenroomError("The environment gave a reward or a statistic that is not a finite number.")
        self.rewards.update(seen.rewards)
        self.stats |= seen.stats


def task_of(prompt: Prompt) -> TaskRow:
    text = prompt.messages[-1]["content"]
    seed = str(prompt.columns.get("seed", "")).strip()
    number = int(seed) if seed.isdecimal() else zlib.crc32((seed or text).encode())
    return {**prompt.columns, "task": text, "seed": number}


def with_rules(system_prompt: str, rules: str | None) -> str:
    """Append an environment's rules to a system prompt, unless it has them from a warm-up on demonstrations."""
    return system_prompt if not rules or rules in system_prompt else f"{system_prompt}\n\n{rules}".strip()


@dataclass(frozen=True)
class EpisodeRunner:
    """Plays an environment's episodes, recording their tokens and loss mask."""

    environment: Environment
    aux_client: AuxModelClient
    renderer: Renderer
    max_turns: int
    max_length: int

    def play(self, prompt: Prompt, write: Callable[[list[int], int, int], Completion]) -> EpisodeResult:
        """Play one episode, sampling with `write(tokens so far, room left, turn)`.

        A failure of the environment is stored in the result. One of `write` is raised, as it concerns the whole run.
        """
        played, sampling = EpisodeResult(prompt, prompt.messages, RolloutTokens(prompt=[])), False

        def act(turn: int) -> str:
            nonlocal sampling
            if len(tokens := played.track.prompt + played.track.ids) >= self.max_length:
                raise GreenroomError(f"It outgrew {self.max_length:,} tokens. Raise max_length.")
            sampling = True
            played.add(write(tokens, self.max_length - len(tokens), turn))
            sampling = False
            return played.turns[-1].text

        def observe(seen: Observation) -> None:
            (self._extend_with if played.turns else self._begin)(played, seen)

        try:
            episode = self.environment.open(task_of(prompt), self.aux_client)
            try:
                if not run_episode(episode, act, observe, self.max_turns):
                    played.error = f"It had not ended after {self.max_turns} turns. Raise max_turns."
            finally:
                close_episode(episode, self.environment.name)
        except (Exception, SystemExit) as error:
            if sampling or isinstance(error, CapReachedError | CancelledError):
                raise
            known = isinstance(error, GreenroomError)
            log.info("An episode of %s failed: %s", self.environment.name, error, exc_info=not known)
            played.error = str(error) if known else f"{type(error).__name__}: {error}"
        return played

    def _begin(self, played: EpisodeResult, seen: Observation) -> None:
        if seen.done:
            raise GreenroomError("It was over before the policy's first turn.")
        played.add_rewards(seen)
        first = played.prompt.messages[0]
        system = with_rules(first["content"] if first["role"] == "system" else "", seen.system)
        played.prefix = [{"role": "system", "content": system}] if system else []
        played.prefix.append({"role": "user", "content": seen.text})
        played.track.prompt = self.renderer.prompt(played.prefix)

    def _extend_with(self, played: EpisodeResult, seen: Observation) -> None:
        played.add_rewards(seen)
        if seen.done:
            played.closing = seen.text
            return
        reply = {"role": "user", "content": seen.text}
        between = self.renderer.after_reply([*played.prefix, *played.rest[:-1]], reply)
        ended_itself = between[:1] == played.track.ids[-1:] and not played.turns[-1].cut_off
        played.extend(between[ended_itself:], [], own=False)
        played.rest.append(reply)
