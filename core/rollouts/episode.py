"""One episode, turn by turn. Its tokens only ever grow, so what is trained is what the policy really saw."""

import contextlib
import logging
import math
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..common.errors import CancelledError, GreenroomError
from ..data.dialects.messages import Messages
from ..data.rendering import Renderer
from ..schema.budget import CapReachedError
from .aux_models import AuxModelClient
from .environments.base import Environment, Observation, TaskRow
from .sampler import Completion
from .types import Prompt, RolloutTokens

log = logging.getLogger(__name__)


@dataclass
class EpisodeResult:
    """An episode, or a single answer."""

    prompt: Prompt
    opening: Messages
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
        return self.opening is not self.prompt.messages

    def add(self, written: Completion) -> None:
        self.turns.append(written)
        reasoning = {"reasoning_content": written.reasoning} if written.reasoning else {}
        self.rest.append({"role": "assistant", "content": written.text, **reasoning})
        self.extend(written.ids, written.logprobs, own=True)

    def extend(self, ids: list[int], logprobs: list[float], *, own: bool) -> None:
        self.track.ids += ids
        self.track.own += [own] * len(ids)
        self.track.logprobs += logprobs or [0.0] * len(ids)

    def hear(self, seen: Observation) -> None:
        if not all(map(math.isfinite, (*seen.rewards.values(), *seen.stats.values()))):
            raise GreenroomError("The environment gave a reward or a statistic that is not a finite number.")
        self.rewards.update(seen.rewards)
        self.stats |= seen.stats


def task_of(prompt: Prompt) -> TaskRow:
    text = prompt.messages[-1]["content"]
    seed = str(prompt.columns.get("seed", "")).strip()
    return {
        **prompt.columns,
        "task": text,
        "seed": int(seed) if seed.isdecimal() else zlib.crc32((seed or text).encode()),
    }


def with_rules(system_prompt: str, rules: str | None) -> str:
    """A version that was warmed up on demonstrations has the rules in its prompt already."""
    return system_prompt if not rules or rules in system_prompt else f"{system_prompt}\n\n{rules}".strip()


@dataclass(frozen=True)
class EpisodeRunner:
    """Where episodes are played."""

    environment: Environment
    aux_client: AuxModelClient
    renderer: Renderer
    max_turns: int
    max_length: int

    def play(self, prompt: Prompt, write: Callable[[list[int], int, int], Completion]) -> EpisodeResult:
        """`write` is given the tokens so far, the room left and the turn's number. Its failures are the run's."""
        played = EpisodeResult(prompt, prompt.messages, RolloutTokens(prompt=[]))
        with contextlib.ExitStack() as ending:
            with self._blaming(played):
                episode = self.environment.open(task_of(prompt), self.aux_client)
                ending.callback(self._close, episode.close)
                self._begin(played, seen := episode.reset())
            while not played.error and not seen.done:
                tokens = played.track.prompt + played.track.ids
                if len(played.turns) == self.max_turns:
                    played.error = f"It had not ended after {self.max_turns} turns. Raise max_turns."
                elif len(tokens) >= self.max_length:
                    played.error = f"It outgrew {self.max_length:,} tokens. Raise max_length."
                else:
                    played.add(write(tokens, self.max_length - len(tokens), len(played.turns)))
                    with self._blaming(played):
                        self._go_on(played, seen := episode.step(played.turns[-1].text))
        return played

    def _begin(self, played: EpisodeResult, seen: Observation) -> None:
        if seen.done:
            raise GreenroomError("It was over before the policy's first turn.")
        played.hear(seen)
        first = played.prompt.messages[0]
        system = with_rules(first["content"] if first["role"] == "system" else "", seen.system)
        played.opening = [{"role": "system", "content": system}] if system else []
        played.opening.append({"role": "user", "content": seen.text})
        played.track.prompt = self.renderer.prompt(played.opening)

    def _go_on(self, played: EpisodeResult, seen: Observation) -> None:
        played.hear(seen)
        if seen.done:
            played.closing = seen.text
            return
        reply = {"role": "user", "content": seen.text}
        between = self.renderer.after_reply([*played.opening, *played.rest[:-1]], reply)
        ended_itself = between[:1] == played.track.ids[-1:] and not played.turns[-1].cut_off
        played.extend(between[ended_itself:], [], own=False)
        played.rest.append(reply)

    @contextlib.contextmanager
    def _blaming(self, played: EpisodeResult) -> Iterator[None]:
        try:
            yield
        except (CapReachedError, CancelledError):
            raise
        except (Exception, SystemExit) as error:
            known = isinstance(error, GreenroomError)
            log.info("An episode of %s failed: %s", self.environment.name, error, exc_info=not known)
            played.error = str(error) if known else f"{type(error).__name__}: {error}"

    def _close(self, close: Callable[[], None]) -> None:
        try:
            close()
        except Exception:
            log.info("An episode of %s did not close", self.environment.name, exc_info=True)
